"""Helpers for the tests of `evaluate`, `explain`, `suggest` and the HTML report."""

import base64
import json
import re
from collections import defaultdict
from html.parser import HTMLParser

import cv2
import numpy as np

from tests.support.cli import run_cli


def run_json_lines(*arguments, exit_code=0):
    """Run a command with `--json`, check its exit code, and return the objects that it prints."""
    result = run_cli(*arguments, "--json")
    assert result.exit_code == exit_code, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def run_json(*arguments, exit_code=0):
    """Like `run_json_lines`, for a command that prints exactly one object."""
    (results,) = run_json_lines(*arguments, exit_code=exit_code)
    return results


def run_failing(*arguments):
    """Run a command that must fail with exit code 1 and no output, and return its stderr."""
    result = run_cli(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr


class ReportPage(HTMLParser):
    """The content of an HTML report, by section ID. What precedes the first section is "top"."""

    def __init__(self, path):
        super().__init__()
        self.texts, self.plot_texts, self.images = (defaultdict(list) for _ in range(3))
        self.urls, self._section, self._is_in_plot = [], "top", False
        self.html = path.read_text("utf-8")
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self._section = attributes["id"] if tag == "section" else self._section
        self._is_in_plot |= tag == "svg"
        self.urls += [value for key, value in attributes.items() if re.search("src|href", key)]
        if tag == "img":
            encoded = np.frombuffer(base64.b64decode(attributes["src"].split(",")[1]), np.uint8)
            self.images[self._section].append(cv2.imdecode(encoded, cv2.IMREAD_COLOR))

    def handle_endtag(self, tag):
        self._is_in_plot &= tag != "svg"

    def handle_data(self, data):
        (self.plot_texts if self._is_in_plot else self.texts)[self._section].append(data.strip())
