"""Reads a legend: a CSV that maps the numbers or colors in masks to class names."""

import re
from pathlib import Path

from scenewise.errors import ScenewiseError
from scenewise_trainer.datasets.csv_reader import check_cells, prefix_errors_with_line, read_rows
from scenewise_trainer.datasets.dataset import register_spelling

MAX_CLASSES = 255
_VALUE_PATTERN = re.compile(r"#[0-9a-f]{6}|[0-9]{1,5}")

Legend = dict[str, str]  # maps a mask value, such as "7" or "#00ff80", to a label


def read_legend(path: Path) -> Legend:
    """Return the legend at `path`, with lowercase colors and without leading zeros in numbers."""
    if not path.is_file():
        raise ScenewiseError(f"{path} is not a file. Give a CSV with the columns value,label.")
    legend: Legend = {}
    spellings: dict[str, str] = {}
    for line_number, row in read_rows(path, ("value", "label")):
        with prefix_errors_with_line(path, line_number):
            value = _parse_value(row.get("value", ""))
            if not (label := row.get("label")):
                raise ScenewiseError(
                    f"`label` is empty. Fill it in, or remove the line to leave {value} unlabelled."
                )
            check_cells(row, ["label"], [])
            register_spelling(spellings, label, "the legend")
            if legend.setdefault(value, label) != label:
                raise ScenewiseError(f"{value} is already {legend[value]!r}. Keep one line.")
    if not 2 <= len(spellings) <= MAX_CLASSES:
        raise ScenewiseError(f"{path} has {len(spellings)} label(s). Use 2 to {MAX_CLASSES}.")
    return legend


def _parse_value(text: str) -> str:
    """Return the canonical form of a mask value: "007" becomes "7", and "#00FF80" "#00ff80"."""
    if not _VALUE_PATTERN.fullmatch(value := text.lower()):
        raise ScenewiseError(f"`value` is {text!r}. Write a number (7) or a colour (#00ff80).")
    return value if value.startswith("#") else str(int(value))
