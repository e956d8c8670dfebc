"""Reads CSV files as editors and spreadsheets save them, and resolves the paths that they list."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cache
from itertools import islice
from pathlib import Path

from scenewise.errors import ScenewiseError
from scenewise.media.file_discovery import format_path

MAX_BYTES = 2**28
_COLUMN_SYNONYMS = {"begin": "start", "from": "start", "finish": "end", "stop": "end", "to": "end"}
_HEADER_SEARCH_LINES = 20  # a title may precede the header


def read_rows(
    path: Path, required_columns: Sequence[str], optional_columns: Sequence[str] = ()
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number of each non-empty row, and its cells by lowercase column name.

    The header is the first line that names all `required_columns`. The delimiter may be a comma, a
    semicolon or a tab.
    """
    _index_directory.cache_clear()
    columns, hint = (*required_columns, *optional_columns), ""
    text = _read_text(path)
    try:
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for cells in islice(reader, _HEADER_SEARCH_LINES):
                header = [cell.strip().lower() for cell in cells]
                if set(required_columns) <= set(header):
                    _check_header(header, columns, path)
                    for row in ([cell.strip() for cell in cells] for cells in reader):
                        if any(row[len(header) :]):
                            raise csv.Error(f"{len(row)} cells, but the header has {len(header)}")
                        if any(row):
                            yield reader.line_num, dict(zip(header, row, strict=False))
                    return
                if {"file", "mask"} <= set(header):
                    hint = ". It lists masks, which are for a grid model: train with --legend."
    except csv.Error as error:
        raise ScenewiseError(
            f"{path}, line {reader.line_num}: {error}. Put quotes around cells that contain commas."
        ) from None
    names = " and ".join(f"`{column}`" for column in required_columns)
    raise ScenewiseError(
        f"{path} has no header that names {names}. Make its first line {','.join(columns)}{hint}"
    )


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise ScenewiseError(f"{path} exceeds 256 MiB. Give a CSV or a dataset directory.")
    try:
        return unicodedata.normalize("NFC", path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise ScenewiseError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None


def _check_header(header: list[str], columns: Sequence[str], path: Path) -> None:
    """Reject duplicates and likely misspellings of `columns`, which would mislabel frames.

    Any other column in `header` is allowed.
    """
    for name in header:
        if name in (*columns, "topic") and header.count(name) > 1:
            raise ScenewiseError(f"{path} has two `{name}` columns. Remove one.")
        words = [_COLUMN_SYNONYMS.get(word, word) for word in re.findall("[a-z]+", name)]
        for column in sorted(set(columns) - set(header)):
            if name.startswith(column) or get_close_matches(column, words, cutoff=0.8):
                raise ScenewiseError(
                    f"{path} has a column {name!r} but no `{column}`. Rename it to `{column}`, "
                    f"or add an empty `{column}` column if it means something else."
                )


@contextmanager
def prefix_errors_with_line(path: Path, line_number: int) -> Iterator[None]:
    """Add `path` and `line_number` to the message of a ScenewiseError raised in the block."""
    try:
        yield
    except ScenewiseError as error:
        raise ScenewiseError(f"{path}, line {line_number}: {error}") from None


def check_cells(row: dict[str, str], required: Sequence[str], optional: Sequence[str]) -> None:
    """Raise if the cell of a `required` column is empty, or a listed column's has a line break."""
    for column in required:
        if not row.get(column):
            raise ScenewiseError(f"`{column}` is empty. Fill it in, or remove the line.")
    if any("\n" in row.get(column, "") for column in (*required, *optional)):
        raise ScenewiseError("a cell that ends here spans several lines. Close its quotes.")


def parse_path(csv_path: Path, cell: str) -> Path:
    """Return the path in `cell`, which is relative to the CSV and may use backslashes."""
    return csv_path.parent / cell.replace("\\", "/")


def resolve_path(csv_path: Path, cell: str) -> Path:
    """Return the existing path that `cell` names, ignoring case and Unicode normalization form."""
    return _find_existing_path(parse_path(csv_path, cell))


def _find_existing_path(path: Path) -> Path:
    """Return `path` if it exists, or else the one path that has equal case-folded names."""
    if path.exists():
        return path
    paths_by_name = _index_directory(_find_existing_path(path.parent))
    matches = paths_by_name.get(format_path(path.name).casefold(), [])
    if len(matches) != 1:
        raise ScenewiseError(f"{path} does not exist. Give paths relative to the CSV's directory.")
    return matches[0]


@cache
def _index_directory(directory: Path) -> dict[str, list[Path]]:
    """Return the children of `directory` by their normalized, case-folded names."""
    paths_by_name: dict[str, list[Path]] = {}
    for path in directory.glob("*"):
        paths_by_name.setdefault(format_path(path.name).casefold(), []).append(path)
    return paths_by_name
