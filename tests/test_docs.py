"""The manual's links resolve, and its commands parse, including those that cannot run here."""

import re
import shlex
from itertools import takewhile

import pytest

from scenewise.commands.main import list_commands, parse_arguments
from tests.support.manual import PAGES, ROOT, extract_code_blocks, split_commands

COMMAND_PATTERN = "|".join(name for name, *_ in list_commands())
SHELL_OPERATORS = ("&", "&&", "|", ">")


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_documented_arguments():
    """Return the arguments of each `scenewise` command in the manual's shell examples."""
    script = "".join(block for page in PAGES for block in extract_code_blocks(page, "sh"))
    matches = (
        re.search(rf"\bscenewise ((?:{COMMAND_PATTERN})\b.*)", line)
        for line in split_commands(script)
    )
    return [
        list(takewhile(lambda token: token not in SHELL_OPERATORS, shlex.split(match[1])))
        for match in filter(None, matches)
    ]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    for target, anchor in links:
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_make_targets_exist(page):
    defined = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    documented = re.findall(r"(?:`|^)make ([a-z-]+)(?=`| [A-Z #]|$)", page.read_text("utf-8"), re.M)
    assert set(documented) <= set(defined)


@pytest.mark.parametrize("arguments", list_documented_arguments(), ids=" ".join)
def test_commands_parse(arguments):
    assert parse_arguments(arguments).run.__module__.endswith(f".{arguments[0]}")
