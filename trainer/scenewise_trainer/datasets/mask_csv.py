"""Reads and validates the dataset of a grid model: a CSV of images and their masks."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from os.path import realpath
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from scenewise.common.formatting import format_percent, quote_names
from scenewise.errors import BadFrame, ScenewiseError
from scenewise.media.file_discovery import is_video
from scenewise.media.images.reader import read_image
from scenewise_trainer.datasets import csv_reader
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.masks import MaskReader, check_mask_aspect_ratio
from scenewise_trainer.datasets.suggestion_names import assign_recording_group
from scenewise_trainer.mpi.cluster import Cluster, CollectiveError

log = logging.getLogger(__name__)

_REQUIRED_COLUMNS, _OPTIONAL_COLUMNS = ("file", "mask"), ("group",)
_MAX_UNKNOWN_FRACTION = 0.2  # of mask pixels that the legend may lack without a warning


def read_mask_csvs(csv_paths: Sequence[Path]) -> list[DatasetEntry]:
    """Return an entry, with a `mask` and an empty label, for each distinct image and group."""
    entries: dict[tuple[str, str | None], DatasetEntry] = {}
    mask_by_image: dict[str, str] = {}
    for path in csv_paths:
        if not path.is_file():
            raise ScenewiseError(
                f"{path} is not a file. A grid model needs a CSV with the columns file,mask,group."
            )
        for line_number, row in csv_reader.read_rows(path, _REQUIRED_COLUMNS, _OPTIONAL_COLUMNS):
            with csv_reader.prefix_errors_with_line(path, line_number):
                entry = _parse_row(row, path)
                image_path, mask_path = realpath(entry.path), realpath(entry.mask or "")
                if mask_by_image.setdefault(image_path, mask_path) != mask_path:
                    raise ScenewiseError(f"{entry.path.name} has another mask already. Keep one.")
            entries.setdefault((image_path, entry.group), entry)
    if not entries:
        raise ScenewiseError(f"{csv_paths[0]} has no rows. Add a line for each image.")
    return list(entries.values())


def _parse_row(row: dict[str, str], csv_path: Path) -> DatasetEntry:
    csv_reader.check_cells(row, _REQUIRED_COLUMNS, _OPTIONAL_COLUMNS)
    path, mask = (csv_reader.resolve_path(csv_path, row[column]) for column in ("file", "mask"))
    if is_video(path):
        raise ScenewiseError(f"{path.name} is a video. Save the frame that the mask was drawn on.")
    name = row.get("group") or None
    entry = DatasetEntry(path, "", group=name and name.casefold(), group_name=name, mask=mask)
    return assign_recording_group(entry)


def validate_masks(entries: list[DatasetEntry], reader: MaskReader, cluster: Cluster) -> NDArray:
    """Return the number of grid cells of each class in each mask, shape (entry_count, class_count).

    Raise if a mask is invalid or the legend matches no cell. This is a collective operation.
    """
    inspections = cluster.map(lambda entry: _inspect_mask(entry, reader), entries)
    cell_counts, unknown_counts_by_mask, pixel_counts = zip(*inspections, strict=True)
    unknown_counts = Counter[str]()
    for counts in unknown_counts_by_mask:
        unknown_counts.update(counts)
    unknown_values = ", ".join(value for value, _ in unknown_counts.most_common(5))
    if not np.any(cell_counts):
        raise CollectiveError(
            "The legend matches no cell of the masks, whose most common unlisted values are "
            f"{unknown_values or 'transparent'}. Add the masks' values to the legend."
        )
    unknown_fraction = unknown_counts.total() / sum(pixel_counts)
    if unknown_fraction > _MAX_UNKNOWN_FRACTION and not cluster.rank:
        log.warning(
            "%s of the masks is unlabelled, since the legend lacks %s. Add any that are classes.",
            format_percent(unknown_fraction),
            unknown_values,
        )
    return np.array(cell_counts)


def drop_absent_classes(reader: MaskReader, cell_counts: NDArray) -> MaskReader:
    """Return `reader` without the classes that have no cell, since they cannot be learned.

    `cell_counts` has shape (entry_count, class_count). Raise if fewer than two classes remain.
    """
    classes = tuple(compress(reader.classes, cell_counts.sum(axis=0)))
    absent = quote_names(*(name for name in reader.classes if name not in classes))
    remedy = "Check the legend's values, or use a finer --grid."
    if len(classes) < 2:
        raise ScenewiseError(
            f"The masks have cells of only {quote_names(*classes)}, and none of {absent}. {remedy}"
        )
    if absent:
        log.warning("Leaving out %s: no cell is more than half covered by it. %s", absent, remedy)
    return replace(reader, classes=classes)


def _inspect_mask(entry: DatasetEntry, reader: MaskReader) -> tuple[NDArray, Counter[str], int]:
    """Return the mask's cell count per class, pixel count per unknown value and total pixel count.

    Raise if its aspect ratio differs from its image's.
    """
    assert entry.mask
    class_map, unknown_counts = reader.read(entry.mask)
    if class_map.shape[::-1] != _read_header_size(entry.path):
        with suppress(BadFrame):  # extraction reports an unreadable image
            frame = read_image(entry.path)
            check_mask_aspect_ratio(entry.mask, class_map, frame.width, frame.height)
    cells = reader.compute_cell_classes(reader.apply_view(class_map))
    cell_counts = np.bincount(cells[cells >= 0], minlength=len(reader.classes))
    return cell_counts, unknown_counts, class_map.size


def _read_header_size(path: Path) -> tuple[int, int] | None:
    """Return (width, height) from a JPEG or PNG header, which avoids decoding most images twice.

    Return None for any other file, and if the EXIF orientation swaps the axes.
    """
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            return image.size if image.getexif().get(ExifTags.Base.Orientation, 1) < 5 else None
    except Exception:  # each Pillow plugin raises its own exception types
        return None
