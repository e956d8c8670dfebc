"""Chooses `max_aspect`: the full frame for a dataset of wide frames, or else the central square."""

import numpy as np

from scenewise.errors import BadFrame
from scenewise.imaging.view import View
from scenewise_trainer.datasets.work_items import WorkItem, close_videos
from scenewise_trainer.extraction.cache import DescriptorCache
from scenewise_trainer.extraction.cache_key import compute_cache_key
from scenewise_trainer.mpi.cluster import Cluster

SQUARE_MAX_ASPECT, FULL_FRAME_MAX_ASPECT = 1.0, 100.0
_MIN_WIDE_ASPECT = 1.2  # the long side over the short; it includes the 11:9 video format
_MIN_WIDE_FRACTION = 0.25  # low, since the full frame helps wide samples and costs squares nothing
_MEASURED_SAMPLE_COUNT = 32


def choose_max_aspect(
    work_items: list[WorkItem], view: View, cache: DescriptorCache, cluster: Cluster
) -> float:
    """Return FULL_FRAME_MAX_ASPECT if enough samples are wide in `view`, or else SQUARE_MAX_ASPECT.

    It measures an evenly spaced subset of the samples. This is a collective operation.
    """
    item_ends = np.cumsum([item.sample_count for item in work_items])
    positions = (np.arange(_MEASURED_SAMPLE_COUNT) + 0.5) * item_ends[-1] / _MEASURED_SAMPLE_COUNT
    indices, counts = np.unique(np.searchsorted(item_ends, positions), return_counts=True)
    aspects = cluster.map(lambda index: _read_aspect(work_items[index], cache), indices.tolist())
    close_videos()
    left, top, right, bottom = view.get_unrotated_region()
    view_aspects = np.repeat(aspects, counts) * (right - left) / (bottom - top)
    wide_count = np.sum(np.maximum(view_aspects, 1 / view_aspects) >= _MIN_WIDE_ASPECT)
    min_wide_count = max(_MIN_WIDE_FRACTION * np.isfinite(view_aspects).sum(), 1)
    return FULL_FRAME_MAX_ASPECT if wide_count >= min_wide_count else SQUARE_MAX_ASPECT


def _read_aspect(item: WorkItem, cache: DescriptorCache) -> float:
    """Return the first frame's width / height, or NaN if it is unreadable (reported later)."""
    key = compute_cache_key(item.content_digest, item.entry.start_s, "aspect")
    if not (record := cache.get(key)):
        try:
            _, frame = next(item.read_frames())
        except (BadFrame, StopIteration):
            return np.nan
        record = cache.put(key, np.float64(frame.width / frame.height).tobytes())
    return float(np.frombuffer(record.read())[0])
