"""Determines the training view from `--rotate` and `--region`, or from suggested files' names."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from scenewise.common.formatting import format_count
from scenewise.errors import ScenewiseError
from scenewise.imaging.view import Region, View
from scenewise.media.file_discovery import find_media, format_path
from scenewise_trainer.datasets.csv_reader import parse_path, read_rows
from scenewise_trainer.datasets.suggestion_names import parse_view

log = logging.getLogger(__name__)


def resolve_view(dataset_paths: Sequence[Path], rotate: int | None, region: Region | None) -> View:
    """Return the view in the names of the datasets' suggested files, or else the default view.

    `rotate` and `region` override it unless they are None. Raise if the files' views still differ,
    since a model has one view.
    """
    default_view = View().with_overrides(rotate, region)
    if rotate is not None and region is not None:
        return default_view
    first_file_by_view: dict[View, Path] = {}
    unsuggested_count = 0
    for file in (file for path in dataset_paths for file in _list_files(path)):
        if suggested_view := parse_view(file):
            first_file_by_view.setdefault(suggested_view.with_overrides(rotate, region), file)
        else:
            unsuggested_count += 1
    view, *conflicts = first_file_by_view or [default_view]
    if conflicts:
        other = conflicts[0]
        flags = [f"--{key}" for key in ("rotate", "region") if vars(view)[key] != vars(other)[key]]
        raise ScenewiseError(
            f"`suggest` selected {format_path(first_file_by_view[view])} with "
            f"{format_view_flags(view)}, but {format_path(first_file_by_view[other])} with "
            f"{format_view_flags(other)}. A model has one view. "
            f"Give `train` the live camera's {' and '.join(flags)}, or train a model for each."
        )
    if view != default_view:
        log.info("Using %s, from the names of the suggested frames.", format_view_flags(view))
        if unsuggested_count:
            log.warning(
                "The view %s also applies to %s that `suggest` did not select. Check that they are "
                "stored as the camera delivers them, and not already rotated or cropped.",
                format_view_flags(view),
                format_count(unsuggested_count, "file"),
            )
    return view


def format_view_flags(view: View) -> str:
    """Return the command-line flags that select `view`."""
    return f"--rotate {view.rotate} --region " + ",".join(f"{edge:g}" for edge in view.region)


def _list_files(dataset_path: Path) -> Iterator[Path]:
    """Yield the files of class directories or of a CSV. The dataset's reader reports any error."""
    with suppress(ScenewiseError, OSError):
        if dataset_path.is_dir():
            yield from (file for file in find_media(dataset_path) if file.parent != dataset_path)
        elif dataset_path.is_file():
            for _, row in read_rows(dataset_path, ("file",)):
                yield parse_path(dataset_path, row.get("file", ""))
