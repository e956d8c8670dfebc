"""Selects the camera topic of a ROS recording."""

from collections.abc import Callable, Mapping

from scenewise.errors import BadFrame, ScenewiseError

_COMPRESSED_SUFFIX = "/compressed"
# A raw topic with a smaller fraction of its compressed topic's frames was throttled, or exceeded
# the disk's bandwidth.
_MIN_RAW_FRACTION = 0.9
_REMEDY = "Name one with --topic, a `topic` column in a CSV, or `topic` in the runtime's settings"


class TopicSelectionError(ScenewiseError):
    """The topic is ambiguous or absent. Unlike BadFrame, it must not make callers skip the file."""


def select_topic(
    frame_counts: Mapping[str, int], requested: str | None, is_depth: Callable[[str], bool]
) -> str:
    """Return the topic that matches `requested`, or without a request, the only camera's topic.

    `frame_counts` has every image topic. Depth topics are not cameras. TOPIC and TOPIC/compressed
    are one camera, and the raw topic is preferred if it has nearly all the frames.
    """
    if requested:
        return _match_topic(frame_counts, requested)
    cameras = []
    for name in sorted(frame_counts):
        raw_name, compressed_name = name.removesuffix(_COMPRESSED_SUFFIX), name + _COMPRESSED_SUFFIX
        is_compressed_copy = raw_name != name and raw_name in frame_counts
        if not (is_compressed_copy or is_depth(name)):
            min_count = _MIN_RAW_FRACTION * frame_counts.get(compressed_name, 0)
            cameras.append(name if frame_counts[name] >= min_count else compressed_name)
    if not cameras:
        topics = _format_topics(frame_counts)
        raise BadFrame(f"it contains only depth images, on {topics}. Record a camera too.")
    if len(cameras) > 1:
        topics = _format_topics({name: frame_counts[name] for name in cameras})
        raise TopicSelectionError(f"it has {len(cameras)} cameras: {topics}. {_REMEDY}.")
    return cameras[0]


def _match_topic(frame_counts: Mapping[str, int], requested: str) -> str:
    """Match `requested` exactly, or ignoring case and outer slashes, or with "/compressed"."""
    if requested in frame_counts:
        return requested
    for target in (_normalize_topic(requested), _normalize_topic(requested) + _COMPRESSED_SUFFIX):
        if len(matches := [name for name in frame_counts if _normalize_topic(name) == target]) == 1:
            return matches[0]
    topics = _format_topics(frame_counts)
    raise TopicSelectionError(f"it has no images on {requested!r}, only on {topics}. {_REMEDY}.")


def _normalize_topic(name: str) -> str:
    return name.strip("/ ").casefold()


def _format_topics(frame_counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name!r} ({count} frames)" for name, count in sorted(frame_counts.items()))
