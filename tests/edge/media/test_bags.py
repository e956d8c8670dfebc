import contextlib
import sqlite3
import struct
import sys

import numpy as np
import pytest

from scenewise.errors import BadFrame, ScenewiseError
from scenewise.media.file_discovery import find_media
from scenewise.media.recording import VideoReader, format_frame_times, resolve_topic
from scenewise.media.ros import image_messages
from scenewise.media.ros.topics import TopicSelectionError
from tests.support import bags
from tests.support.bags import (
    TEXT_MESSAGE,
    build_camera_rows,
    build_compressed_message,
    build_image_message,
    write_bag,
    write_bag_file,
)
from tests.support.videos import read_all_frames

FILE_NAMES = ["a.bag", "a.db3", "a.mcap"]
BLACK_PIXELS = np.zeros((8, 8), np.uint8)


def build_numbered_rows(count=20, size=8, **options):
    """Return the rows of a camera whose nth image has the value n in every pixel."""
    images = (np.full((size, size), number, np.uint8) for number in range(count))
    return build_camera_rows([build_image_message(pixels, "mono8") for pixels in images], **options)


def decode_numbers(frames):
    return [int(frame.pixels[0, 0, 0]) for _, frame in frames]


@pytest.mark.parametrize(
    ("name", "storage", "compression"),
    [
        *(("a.bag", None, mode) for mode in (None, "BZ2", "LZ4")),
        *(("a", "SQLITE3", mode) for mode in (None, "FILE", "MESSAGE")),
        *(("a", "MCAP", mode) for mode in (None, "FILE", "MESSAGE", "STORAGE")),
    ],
)
def test_times_start_at_first_message_of_any_topic(tmp_path, name, storage, compression):
    rows = [(time_s, "/state", TEXT_MESSAGE) for time_s in (0, 30)]
    rows += build_numbered_rows(start_s=12)
    with VideoReader(write_bag(tmp_path / name, rows, storage, compression)) as video:
        frames = list(video.read_frames())
        assert decode_numbers(frames) == list(range(20))
        assert [time_s for time_s, _ in frames] == pytest.approx(12 + np.arange(20) / 10)
        assert (video.fps, video.duration_s) == pytest.approx((10, 14))
        assert video.find_gaps(10) == [(0, 12)] and not video.is_truncated
        assert decode_numbers(video.read_frames(12.5, 13.5, rate=2)) == [5, 10]


@pytest.mark.parametrize("name", FILE_NAMES)
def test_only_requested_frames_are_deserialized(tmp_path, name, monkeypatch):
    deserialize, calls = image_messages.deserialize_message, []
    path = write_bag_file(tmp_path / f"é #1?%20 {name.upper()}", build_numbered_rows(200))
    with VideoReader(path) as video:
        monkeypatch.setattr(
            image_messages, "deserialize_message", lambda *a: calls.append(a) or deserialize(*a)
        )
        frames = [*video.read_frames(18, 20, rate=1), *video.read_frames(3, 5, rate=1)]
    assert decode_numbers(frames) == [180, 190, 30, 40] and len(calls) == 4


def test_fps_is_correct_and_times_are_distinct_despite_bursts_and_gaps(tmp_path):
    rows = build_numbered_rows(100)  # then in pairs, with a gap of 100 s halfway
    rows = [(n // 2 / 5 + 100 * (n >= 50), *row[1:]) for n, row in enumerate(rows)]
    with VideoReader(write_bag_file(tmp_path / "a.db3", rows)) as video:
        assert video.fps == pytest.approx(10, rel=0.05)
        assert np.diff([time_s for time_s, _ in video.read_frames()]).min() > 2e-6


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".db3", ".mcap"])
def test_split_bag_is_one_recording_and_missing_file_is_reported(tmp_path, suffix):
    (directory := tmp_path / "run").mkdir()
    names, rows = [f"run_{n}{suffix}" for n in range(12)], build_numbered_rows(24)
    for number, name in enumerate(names):
        write_bag_file(directory / name, rows[2 * number : 2 * number + 2])
    (directory / "metadata.yaml").write_text(
        f"rosbag2_bagfile_information:\n  relative_file_paths: {names}\n"
        f"  starting_time: {{nanoseconds_since_epoch: {bags.START_NS}}}\n"
    )
    (directory / f"._run_0{suffix}").write_text("resource fork")
    assert find_media(tmp_path) == find_media(directory) == [directory]
    frames, error = read_all_frames(directory)
    assert decode_numbers(frames) == list(range(24)) and not error
    (directory / names[0]).unlink()
    frames, error = read_all_frames(directory)
    assert decode_numbers(frames) == list(range(2, 24)) and frames[0][0] == pytest.approx(0.2)
    assert names[0] in error


@pytest.mark.parametrize(("name", "storage"), [("a.bag", None), ("a", "SQLITE3"), ("a", "MCAP")])
def test_clock_reset_preserves_frame_order(tmp_path, name, storage):
    rows = [(s - 2.55 * (s >= 3), *rest) for s, *rest in build_numbered_rows(60)]
    frames, _ = read_all_frames(write_bag(tmp_path / name, rows, storage, by_time=False))
    assert decode_numbers(frames) == list(range(60))
    assert [time_s for time_s, _ in frames] == pytest.approx(np.arange(60) / 10, abs=1e-4)


def test_directory_with_unrelated_metadata_is_not_a_bag(tmp_path):
    (tmp_path / "metadata.yaml").write_text("licence: CC0")
    (tmp_path / "a.jpg").touch()
    assert find_media(tmp_path) == [tmp_path / "a.jpg"]


@pytest.mark.parametrize("name", FILE_NAMES)
def test_invalid_message_loses_only_its_frame(tmp_path, name):
    rows = build_numbered_rows(6)
    rows[0] = 0, "/camera", (bags.IMAGE_TYPE, b"\0\1\0\0invalid")
    rows[3] = 0.3, "/camera", build_image_message(BLACK_PIXELS, "mono8", height=9)
    frames, error = read_all_frames(write_bag_file(tmp_path / name, rows))
    assert decode_numbers(frames) == [1, 2, 4, 5]
    assert format_frame_times([0, 0.3]) in error


@pytest.mark.parametrize(("name", "remedy"), [("a.db3", ".recover"), ("a.mcap", "mcap recover")])
def test_truncated_file_yields_remaining_frames(tmp_path, name, remedy):
    path = write_bag_file(tmp_path / name, build_numbered_rows(60, size=256))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    frames, error = read_all_frames(path)
    assert 30 <= len(frames) <= 40 and decode_numbers(frames) == list(range(len(frames)))
    assert "truncated" in error and remedy in error


def test_ros_1_bag_without_index_suggests_reindex(tmp_path):
    path = write_bag_file(tmp_path / "a.bag", build_numbered_rows(size=64))
    path.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(BadFrame, match=r"truncated.*rosbag reindex"):
        VideoReader(path.rename(tmp_path / "a.bag.active"))


def test_messages_in_write_ahead_log_are_read(tmp_path):
    path = write_bag_file(tmp_path / "a.db3", build_numbered_rows(3))
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute(
            "INSERT INTO messages (topic_id, timestamp, data) "
            "SELECT topic_id, timestamp + 1000000000, data FROM messages"
        )
        db.commit()
        assert decode_numbers(read_all_frames(path)[0]) == [0, 1, 2] * 2


def test_unchunked_mcap_of_ros_1_messages_is_read(tmp_path):
    def build_record(opcode, header, *texts):
        content = header + b"".join(struct.pack("<I", len(text)) + text for text in texts)
        return struct.pack("<BQ", opcode, len(content)) + content

    records = [
        build_record(1, b"", b"ros1", b""),  # header
        build_record(3, b"\1\0", b"sensor_msgs/Image", b"ros1msg", b""),  # schema
        build_record(4, b"\5\0\1\0", b"/camera", b"ros1", b""),  # channel
    ]
    for index, (*_, message) in enumerate(build_numbered_rows(4)):
        header = struct.pack("<HIQQ", 5, index, index * 10**8, 0)
        records.append(build_record(5, header + bags.serialize_message(message, is_ros1=True)))
    records.append(build_record(2, bytes(20)))  # footer
    (path := tmp_path / "a.mcap").write_bytes(b"".join(records).join([b"\x89MCAP0\r\n"] * 2))
    frames, error = read_all_frames(path)
    assert decode_numbers(frames) == [0, 1, 2, 3] and not error


@pytest.mark.slow
@pytest.mark.parametrize("name", FILE_NAMES)
def test_random_corruption_raises_only_expected_errors(tmp_path, name):
    intact = np.fromfile(write_bag_file(tmp_path / name, build_numbered_rows(5)), np.uint8)
    used_offsets = np.flatnonzero(intact & 0xDF)  # padding is zeros or spaces
    rng, failure_count = np.random.default_rng(0), 0
    for trial in range(150):
        data = intact.copy()
        data[rng.choice(used_offsets, 4)] = rng.integers(256, size=4)
        data[: None if trial % 3 else rng.choice(used_offsets)].tofile(tmp_path / name)
        try:
            failure_count += bool(read_all_frames(tmp_path / name)[1])
        except (BadFrame, TopicSelectionError):
            failure_count += 1
    assert failure_count > 50


RAW, COMPRESSED = build_image_message(BLACK_PIXELS, "mono8"), build_compressed_message(BLACK_PIXELS)
MONO_16 = build_image_message(BLACK_PIXELS.astype(np.uint16), "16UC1")
FLOAT_DEPTH = build_image_message(BLACK_PIXELS.astype(np.float32), "32FC1")
COMPRESSED_DEPTH = build_compressed_message(BLACK_PIXELS, "16UC1; compressedDepth png")


def write_topics(tmp_path, topics):
    rows = [row for topic, messages in topics.items() for row in build_camera_rows(messages, topic)]
    return write_bag_file(tmp_path / "a.mcap", rows)


@pytest.mark.parametrize(
    ("topics", "requested", "expected"),
    [
        ({"/a": [RAW], "/a/compressed": [COMPRESSED]}, None, "/a"),
        ({"/a": [RAW], "/a/compressed": [COMPRESSED] * 5}, None, "/a/compressed"),
        ({"/a": [RAW], "/depth": [MONO_16], "/depth/compressed": [COMPRESSED]}, None, "/a"),
        ({"/depth/rgb": [RAW], "/z": [FLOAT_DEPTH], "/y": [COMPRESSED_DEPTH]}, None, "/depth/rgb"),
        ({"/thermal": [MONO_16]}, None, "/thermal"),
        ({"/a": [RAW], "/Rear": [RAW]}, "rear/", "/Rear"),
        ({"/a": [RAW], "/b/compressed": [COMPRESSED]}, "/b", "/b/compressed"),
    ],
)
def test_resolve_topic_selects_camera(tmp_path, topics, requested, expected):
    assert resolve_topic(write_topics(tmp_path, topics), requested) == expected


@pytest.mark.parametrize("requested", [None, "/c"])
def test_ambiguous_or_unknown_topic_error_lists_cameras(tmp_path, requested):
    path = write_topics(tmp_path, {"/a": [RAW] * 2, "/thermal": [MONO_16] * 3})
    pattern = r"a\.mcap.*'/a' \(2 frames\), '/thermal' \(3 frames\).*--topic"
    with pytest.raises(TopicSelectionError, match=pattern):
        resolve_topic(path, requested)


@pytest.mark.parametrize(
    ("message", "pattern"), [(TEXT_MESSAGE, "'std_msgs/msg/String'"), (FLOAT_DEPTH, "depth.*'/a'")]
)
def test_bag_without_camera_error_names_content(tmp_path, message, pattern):
    with pytest.raises(BadFrame, match=pattern):
        VideoReader(write_topics(tmp_path, {"/a": [message]}))


def test_missing_dependency_error_names_pip_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "scenewise.media.ros.reader", raising=False)
    monkeypatch.setitem(sys.modules, "ruamel.yaml", None)
    with pytest.raises(ScenewiseError, match=r'rosbags.*pip install "\.\[ros\]"'):
        resolve_topic(tmp_path / "a.bag", None)
