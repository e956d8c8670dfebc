"""Writes the selected frames into class directories, which the user corrects and `train` reads."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2

from scenewise.common.atomic_write import check_writable, write_atomic
from scenewise.common.formatting import quote_names
from scenewise.errors import ScenewiseError
from scenewise.imaging.color_conversion import convert_to_bgr
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise.media.file_discovery import format_path, is_system_file
from scenewise_trainer.active_learning.diversity_sampling import Candidate
from scenewise_trainer.datasets.sample_loader import map_sample_frames
from scenewise_trainer.datasets.suggestion_names import format_frame_name, format_image_name

log = logging.getLogger(__name__)
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 97)  # high enough to preserve the frame's texture
_MAX_NAME_BYTES = 200


class Suggestion(NamedTuple):
    candidate: Candidate
    output_path: Path


def check_output_directory(directory: Path) -> None:
    """Raise ScenewiseError unless `directory` is writable, and either new or empty.

    An existing one may hold hours of manual corrections, which must not be mixed with predictions.
    """
    exists = directory.exists()
    if exists and not (directory.is_dir() and all(map(is_system_file, directory.iterdir()))):
        raise ScenewiseError(
            f"{directory} exists, and is not an empty directory. Give a new one: `train` accepts "
            "several, and merges their classes by name."
        )
    check_writable(directory / "frame.jpg" if exists else directory)


def write_suggestions(
    selection: Sequence[tuple[Candidate, int]],
    output_directory: Path,
    file_digests: Mapping[Path, str],
    burst_ids: Mapping[Path, str],
    view: View,
) -> list[Suggestion]:
    """Write each (candidate, cluster index) to the directory of its predicted class or cluster.

    Return those that were written. Image files are copied unchanged. Video frames are saved as
    JPEG, neither cropped nor rotated. The file names record `view`.
    """
    check_output_directory(output_directory)
    candidates = [candidate for candidate, _ in selection]
    labels = [
        candidate.result.best if candidate.result else f"scene-{cluster_index + 1:02}"
        for candidate, cluster_index in selection
    ]
    directory_names = _build_directory_names(labels)

    def write_frame(index: int, frame: Frame) -> Suggestion:
        file, timestamp_s = candidates[index].file, candidates[index].seconds
        if timestamp_s is None:
            name = format_image_name(file, file_digests[file], burst_ids.get(file), view)
            content = file.read_bytes()
        else:
            name = format_frame_name(file, timestamp_s, file_digests[file], view)
            content = cv2.imencode(".jpg", convert_to_bgr(frame), _JPEG_OPTIONS)[1].tobytes()
        path = output_directory / directory_names[labels[index]] / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, content)
        return Suggestion(candidates[index], path)

    written = map_sample_frames(candidates, write_frame)
    missing_files = {candidates[index].file for index in range(len(candidates)) - written.keys()}
    for file in sorted(missing_files):
        log.warning("Could not read %r again, so some suggestions are missing.", format_path(file))
    return list(written.values())


def _build_directory_names(labels: Sequence[str]) -> dict[str, str]:
    """Return a distinct, valid directory name for each label, and warn about those that change.

    A class from a CSV may have a name that is invalid for a directory, such as `wet/icy` or `..`.
    """
    names = {}
    for number, label in enumerate(sorted(set(labels)), 1):
        sanitized = re.sub(r"[/\0]", "-", label).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        is_valid = sanitized == label and label != "." and not is_system_file(Path(label))
        names[label] = label if is_valid else f"class-{number} {sanitized}"
        if not is_valid:
            log.warning(
                "%s is not a valid name for a class directory, so its frames are in %s. To train "
                "on them under the original name, list them in a CSV.",
                quote_names(label),
                quote_names(names[label]),
            )
    return names
