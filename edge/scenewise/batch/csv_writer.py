"""`classify --csv`: one row per frame."""

import codecs
import csv
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from scenewise.batch.classification import LabelledFrame
from scenewise.common.atomic_write import ChecksumTrailer, FileType, check_writable, open_atomic
from scenewise.media.file_discovery import format_path
from scenewise.transport.label_message import LabelMessage

_LOCATION_COLUMNS = ("file", "seconds", "latitude", "longitude")
_RESULT_COLUMNS = ("status", "reason", "label", "confidence", "best", "novelty")
# Text that a spreadsheet would run as a formula, or convert to a number, a date or a boolean.
_NEEDS_ESCAPE = re.compile(
    r"['\t\r]|\s*[-=+@]|(?=.*\d)[\d\s.,:/%$()e+-]+$|\s*(true|false)\s*$", re.IGNORECASE
)
# CSV has no comments, so the checksum is the last row's cell in a final column.
_EMPTY_LAST_CELL = b'""\r\n'
_TRAILER = ChecksumTrailer(b'"crc32:%08x"\r\n')
CSV_FILE_TYPE = FileType("an unedited CSV file from `scenewise classify`", _TRAILER.verify)


@contextmanager
def open_csv_writer(path: Path, names: Iterable[str]) -> Iterator[Callable[[LabelledFrame], None]]:
    """Yield a function that appends a frame's row. The file appears at `path` only on success.

    `names` are the model, class and file names that will be written. They select the encoding.
    """
    check_writable(path, CSV_FILE_TYPE)
    # Excel needs a byte order mark to show non-ASCII text, but the mark confuses other programs.
    encoding = "utf-8" if all(map(str.isascii, names)) else "utf-8-sig"
    with open_atomic(path, CSV_FILE_TYPE) as file:
        writer = csv.writer(codecs.getwriter(encoding)(file), quoting=csv.QUOTE_NONNUMERIC)

        def write_frame(labelled: LabelledFrame) -> None:
            position = labelled.position or (None, None)
            location = format_path(labelled.path), labelled.rounded_timestamp_s, *position
            results = _build_result_columns(labelled.message)
            if not file.tell():
                writer.writerow(map(_escape_cell, (*_LOCATION_COLUMNS, *results, "checksum")))
            writer.writerow(map(_escape_cell, (*location, *results.values(), "")))

        yield write_frame
        if file.tell():
            file.seek(-len(_EMPTY_LAST_CELL), os.SEEK_END)
            _TRAILER.append(file)


def _build_result_columns(message: LabelMessage) -> dict[str, object]:
    """Return every model's values by column name, with floats rounded to six decimals.

    A grid model's scores are the fractions of the frame that its classes cover.
    """
    columns: dict[str, object] = {}
    for prefix, result in message.get_results_by_prefix().items():
        columns |= {prefix + key: getattr(result, key) for key in _RESULT_COLUMNS}
        if prefix or not message.labels:  # named models list their scores only under their names
            stem = prefix + ("cover_" if result.grid else "score_")
            columns |= {stem + name: score for name, score in (result.scores or {}).items()}
    return {
        name: round(value, 6) if isinstance(value, float) else value
        for name, value in columns.items()
    }


def _escape_cell(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would not keep as text."""
    return f"'{value}" if isinstance(value, str) and _NEEDS_ESCAPE.match(value) else value
