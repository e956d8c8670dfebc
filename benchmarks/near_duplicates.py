"""The images that `evaluate` excludes as near-duplicates of training images, rightly or wrongly."""

from functools import cache
from types import SimpleNamespace

import cv2
import numpy as np

from benchmarks import common
from scenewise.imaging.frame import Frame
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View
from scenewise.quality.low_texture import compute_appearance_vector
from scenewise.quality.occlusion import detect_image_fault
from scenewise_trainer.datasets.dataset import read_dataset
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.evaluation.leakage import TrainingOverlap
from scenewise_trainer.evaluation.near_duplicates import SignatureIndex, build_signature_arrays
from scenewise_trainer.evaluation.stills import StillSample, add_near_duplicates, merge_still_groups
from scenewise_trainer.grouping.covariance_descriptor import SIGNATURE_INPUT_SIZE, compute_signature

PHOTO_DATASETS = ("scenes8", "overhead", "intel", "roads", "weather", "aerial", "leaves")
COPY_COUNT = 50
COPY_ENCODINGS = ((1, 60), (0.5, 85))  # scale and JPEG quality


@cache
def extract_signature(path, scale=1, quality=None):
    """Return an image's signature and its ResizedImage. With `quality`, use a JPEG copy of it."""
    pixels = cv2.imread(str(path))
    if quality:
        pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
        pixels = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
    frame = Frame(pixels)
    return compute_signature(frame, View()), resize_frame(frame, View(), SIGNATURE_INPUT_SIZE)


def build_index(entries):
    """Return the SignatureIndex that a model trained on `entries` would have."""
    signatures, images = zip(*(extract_signature(entry.path) for entry in entries), strict=True)
    appearances = [compute_appearance_vector(i, detect_image_fault(i)[1]) for i in images]
    group_names = [entry.group or str(entry.path) for entry in entries]
    samples = SimpleNamespace(
        signatures=np.array(signatures),
        appearance_vectors=np.array(appearances),
        has_image_fault=np.zeros(len(entries), bool),
        timestamps_s=np.full(len(entries), np.nan),
        files=[entry.path for entry in entries],
        groups=np.unique(group_names, return_inverse=True)[1],
    )
    return SignatureIndex(SimpleNamespace(arrays=build_signature_arrays(samples)))


def count_excluded(signature_index, entries, *encoding):
    """Return "N of M" for test entries. Their groups are dropped, so only the pixels count."""
    stills, overlap = [], TrainingOverlap([], is_checked=True, is_included=False)
    for index, entry in enumerate(entries):
        signature, image = extract_signature(entry.path, *encoding)
        match = signature_index.find_match(signature, image)
        ungrouped_entry = DatasetEntry(entry.path, entry.label)
        stills.append(StillSample(index, ungrouped_entry, signature, False, match))
    add_near_duplicates(overlap, stills, merge_still_groups(np.arange(len(stills)), stills))
    return f"{len(overlap.get_excluded_files())} of {len(entries)}"


def measure_dataset(name, training, unrelated, later_frames=()):
    """Return a row of exclusions: copies of `training` entries, `later_frames` and `unrelated`."""
    extract_signature.cache_clear()
    index, copies = build_index(training), training[:: len(training) // COPY_COUNT][:COPY_COUNT]
    counts = [count_excluded(index, copies, *encoding) for encoding in COPY_ENCODINGS]
    counts.append(count_excluded(index, later_frames) if later_frames else "")
    return [name, *counts, count_excluded(index, unrelated)]


def measure_sequences(name, entries):
    """Return `measure_dataset` for training on the first half of every second group."""
    groups = sorted({entry.group for entry in entries})
    sequences = [[entry for entry in entries if entry.group == group] for group in groups]
    training = [entry for frames in sequences[::2] for entry in frames[: len(frames) // 2]]
    later_frames = [entry for frames in sequences[::2] for entry in frames[len(frames) // 2 :]]
    unrelated = [entry for frames in sequences[1::2] for entry in frames]
    return measure_dataset(name, training, unrelated, later_frames)


def main():
    entries = read_dataset(common.find_dataset("daylight"))
    clips = [DatasetEntry(e.path, e.label, group=str(e.subdirectory)) for e in entries]
    rows = [measure_sequences("surface", read_dataset(common.find_dataset("surface")))]
    rows.append(measure_sequences("daylight", clips))
    for name in PHOTO_DATASETS:
        entries = read_dataset(common.find_dataset(name))
        rows.append(measure_dataset(name, entries[::2], entries[1::2]))
    header = ["Dataset", "JPEG at quality 60", "Half size", "Later frames", "Other images"]
    common.print_table("Images excluded as near-duplicates", header, rows)


if __name__ == "__main__":
    main()
