"""Group IDs and the assignment of groups to folds."""

from pathlib import Path

import numpy as np
import pytest

from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.folds import FOLD_COUNT, assign_folds, make_folds
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.datasets.work_items import WorkItem
from scenewise_trainer.extraction.extractor import FRAME_METADATA_DTYPE


def make_image(label, digest, fingerprint, group=None):
    """Return the work item and the metadata of an image."""
    item = WorkItem(DatasetEntry(Path(digest), label, group=group), digest, None, 1, 1)
    return item, np.array([(0, fingerprint, "", 0, 0)], FRAME_METADATA_DTYPE)


def make_segment(label, digest, start_s=0, group=None):
    """Return the work item and the metadata of a video segment with ten samples."""
    item = WorkItem(DatasetEntry(Path(digest), label, group=group), digest, 1, 10, 1)
    metadata = np.zeros(10, FRAME_METADATA_DTYPE)
    metadata["time_s"] = start_s + np.arange(10)
    return item, metadata


def build_table(*items_with_metadata):
    items, metadata = zip(*items_with_metadata, strict=True)
    classes = tuple(sorted({item.entry.label for item in items}))
    return SampleTable.from_work_items(classes, items, metadata)


def count_groups(*items_with_metadata):
    return len(set(build_table(*items_with_metadata).groups))


def test_duplicates_and_named_groups_merge_transitively():
    groups = build_table(
        make_image("a", "x.png", 1),
        make_image("b", "x.bmp", 1, "monday"),  # the same pixels in another file
        make_image("a", "y.png", 2, "monday"),
        make_image("a", "z.png", 3),
    ).groups
    assert groups[0] == groups[1] == groups[2] != groups[3]


def test_video_is_one_group_unless_named_groups_split_it():
    assert count_groups(make_segment("a", "v"), make_segment("b", "v", 10)) == 1
    assert count_groups(make_segment("a", "v", 0, "out"), make_segment("b", "v", 10, "back")) == 2


def test_named_groups_that_share_frames_merge():
    assert count_groups(make_segment("a", "v", 0, "first"), make_segment("a", "v", 0, "copy")) == 1


@pytest.mark.parametrize("seed", range(20))
def test_groups_stay_in_one_fold_and_classes_span_the_folds(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(40), rng.geometric(0.1, 40))
    labels = rng.choice(3, 40, p=[0.7, 0.2, 0.1])[groups]
    labels[rng.random(len(labels)) < 0.1] = 0
    folds = assign_folds(labels, groups, seed)
    assert all(len(set(folds[groups == group])) == 1 for group in range(40))
    for in_class in (labels == label for label in set(labels)):
        assert len(set(folds[in_class])) >= min(len(set(groups[in_class])), FOLD_COUNT - 1)


def test_folds_are_stratified_and_determined_by_the_seed():
    labels, groups = np.repeat([0, 1], [503, 5]), np.arange(508)
    folds = assign_folds(labels, groups, seed=0)
    assert np.ptp(np.bincount(folds[:503])) == 1
    assert sorted(folds[503:]) == list(range(FOLD_COUNT))
    assert np.array_equal(folds, assign_folds(labels, groups, seed=0))
    assert not np.array_equal(folds, assign_folds(labels, groups, seed=1))


def test_class_with_one_recording_is_not_scored():
    samples = build_table(*(make_segment(name[0], name) for name in "a1 a2 b1 b2 c1".split()))
    assert make_folds(samples, samples.groups, 0).is_scored.tolist() == [True] * 40 + [False] * 10


def test_single_recording_is_calibrated_but_not_scored():
    samples = build_table(make_segment("a", "v"), make_segment("b", "v", 10))
    folds = make_folds(samples, samples.groups, 0)
    assert folds.is_calibration_sample.all() and not folds.is_scored.any()
    assert folds.sample_folds.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4] * 2
