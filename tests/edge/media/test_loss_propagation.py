"""A frame must be marked as corrupted if its pixels differ from those of the intact stream."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import av
import numpy as np
import pytest

from scenewise.errors import BadFrame
from scenewise.media.recording import VideoReader, format_frame_times
from scenewise.media.video import h264, h265, nal
from scenewise.media.video.decoder import VideoDecoder
from tests.support.videos import (
    FPS,
    X264_OPTIONS,
    X265_OPTIONS,
    Pattern,
    read_all_frames,
    rewrite_packets,
    write_test_patterns,
)

FORMATS = {
    "h264.ts": f"{X264_OPTIONS} -bf 0",
    "h264-open-gop.mp4": f"{X264_OPTIONS} -x264-params open-gop=1:b-adapt=0",
    "h264-refresh.ts": f"{X264_OPTIONS} -bf 0 -refs 1 -intra-refresh 1",
    "h265.ts": f"{X265_OPTIONS}:bframes=0",
    "h265-open-gop.mp4": X265_OPTIONS,
}
CODECS_WITHOUT_KEYFRAME_FLAG = ["cfhd", "qtrle", "svq1"]
CORRUPTIONS = {
    "dropped": lambda data: None,
    "zeroed": lambda data: data[: -len(data) // 3].ljust(len(data) - 20, b"\0") + data[-20:],
}


@pytest.fixture(scope="module")
def videos(build_shared):
    patterns = {name: Pattern(options) for name, options in FORMATS.items()}
    patterns["mjpeg.avi"] = Pattern("-c:v mjpeg")
    for codec in CODECS_WITHOUT_KEYFRAME_FLAG:
        patterns[f"{codec}.mov"] = Pattern(f"-c:v {codec}", seconds=0.2)
    return build_shared("loss-videos", lambda directory: write_test_patterns(patterns, directory))


def corrupt_packet(path, directory, packet_index, corruption="dropped"):
    """Return a copy of `path` in `directory`, with one of CORRUPTIONS applied to one packet."""

    def rewrite(index, data):
        return CORRUPTIONS[corruption](data) if index == packet_index else data

    return rewrite_packets(path, directory / path.name, rewrite)


def decode_file(path, threads=0):
    """Return the frames of `path`, by frame number."""
    return {round(time_s * FPS): frame for time_s, frame in read_all_frames(path, threads)[0]}


def decode_as_live_stream(path, first_packet=0):
    """Return the frames of `path` from a low-delay decoder, by frame number."""
    with av.open(str(path)) as source:
        stream = source.streams.video[0]
        decoder = VideoDecoder(stream, low_delay=True)
        start_s = stream.start_time * stream.time_base
        packets = list(source.demux(stream))[first_packet:]
        frames = (pair for packet in packets for pair in decoder.decode(packet))
        return {round((record.time_s - start_s) * FPS): frame for record, frame in frames}


def assert_changed_frames_marked(frames, intact):
    """Check that few other frames are marked, and not the last. Return the marked numbers."""
    changed = {n for n, frame in frames.items() if (frame.pixels != intact[n].pixels).any()}
    marked = {n for n, frame in frames.items() if frame.is_corrupted}
    assert changed <= marked
    assert len(marked - changed) <= 6
    assert max(frames) == 99 and 99 not in marked
    return marked


@pytest.mark.slow
@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", FORMATS)
def test_frames_are_marked_from_packet_loss_until_refresh(videos, tmp_path, name, corruption):
    intact, seek_targets = decode_file(videos / name), (60, 35, 12, 45)
    with av.open(str(videos / name)) as source:
        keyframe_indices = [i for i, packet in enumerate(source.demux()) if packet.is_keyframe]
    for packet_index in (1, keyframe_indices[1]):
        path = corrupt_packet(videos / name, tmp_path, packet_index, corruption)
        marked = assert_changed_frames_marked(decode_file(path), intact)
        assert len(marked) > 15
        assert marked == assert_changed_frames_marked(decode_file(path, threads=1), intact)
        with VideoReader(path) as video:
            for number in seek_targets:
                assert next(video.read_frames(number / FPS))[1].is_corrupted == (number in marked)
        if "open-gop" not in name:
            assert marked == assert_changed_frames_marked(decode_as_live_stream(path), intact)


@pytest.mark.parametrize("name", ["h264.ts", "h265.ts"])
def test_lost_transport_packet_is_detected(videos, tmp_path, name):
    data, intact = (videos / name).read_bytes(), decode_file(videos / name)
    with av.open(str(videos / name)) as source:
        offset = list(source.demux())[26].pos - 3 * 188  # inside a keyframe
    (path := tmp_path / name).write_bytes(data[:offset] + data[offset + 188 :])
    assert set(range(26, 50)) <= assert_changed_frames_marked(decode_file(path), intact)


@pytest.mark.parametrize("name", FORMATS)
def test_frames_are_marked_after_joining_stream_midway(videos, name):
    frames = decode_as_live_stream(videos / name, first_packet=10)
    assert_changed_frames_marked(frames, decode_file(videos / name))


def test_lost_non_reference_frame_corrupts_no_other_frame(videos, tmp_path):
    path = videos / "h264-open-gop.mp4"
    with av.open(str(path)) as source:
        index = next(i for i, p in enumerate(source.demux()) if i and not bytes(p)[4] & 0x60)
    frames, _ = read_all_frames(corrupt_packet(path, tmp_path, index))
    assert [frame.is_corrupted for _, frame in frames] == [False] * 99


def test_malformed_sei_unit_corrupts_no_frame(videos, tmp_path):
    def insert_sei(_, data):
        *headers, slice_unit = nal.split_units(data, 0)
        return b"\0" + nal.join_units([*headers, b"\x4e\x01\x05\xf0short\x80", slice_unit], 0)

    path = rewrite_packets(videos / "h265.ts", tmp_path / "a.ts", insert_sei)
    frames, error = read_all_frames(path)
    assert ([frame.is_corrupted for _, frame in frames], error) == ([False] * 100, "")


@pytest.mark.slow
def test_concurrent_decoders_track_corruption_independently(videos, tmp_path, capfd):
    paths = [videos / "h264.ts", corrupt_packet(videos / "h264.ts", tmp_path, 25)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(decode_as_live_stream, paths * 4))
    assert [frames[49].is_corrupted for frames in results] == [False, True] * 4
    assert not any(frame.is_corrupted for frames in results[::2] for frame in frames.values())
    assert not capfd.readouterr().err


def test_low_delay_decoder_outputs_each_frame_with_its_packet(videos):
    with av.open(str(videos / "h264.ts")) as source:
        decoder = VideoDecoder(source.streams.video[0], low_delay=True)
        for packet in list(source.demux())[:-1]:
            ((record, _),) = decoder.decode(packet)
            assert record.time_s == pytest.approx(float(packet.pts * packet.time_base))


def build_nal_unit(header, *fields):
    """A field is a string of bits, or an integer to encode as an Exp-Golomb code."""
    bits = "".join(
        f if isinstance(f, str) else f"{f + 1:b}".zfill(2 * (f + 1).bit_length() - 1)
        for f in fields
    )
    bits += "1".ljust(8 - len(bits) % 8, "0")
    return b"\0\0\1" + bytes([header]) + int(bits, 2).to_bytes(len(bits) // 8, "big")


@pytest.mark.parametrize(
    ("allows_gaps", "frame_nums", "expected"),
    [
        ("0", range(1, 40), []),
        ("0", [1, 2, 4, 5], [4]),
        ("0", [1, 17, 18], [17]),
        ("1", range(2, 80, 2), []),  # the upper temporal layer is dropped
        ("1", [*range(1, 30), 31], [31]),
    ],
)
def test_gap_in_frame_num_is_reported_as_loss(allows_gaps, frame_nums, expected):
    sps = build_nal_unit(0x67, f"{66:08b}", "1" * 16, 0, 0, 2, 1, allows_gaps, 9, 5, "1")
    parser = h264.HeaderParser(sps + build_nal_unit(0x68, 0, 0))
    assert parser.parse_packet(build_nal_unit(0x65, 0, 7, 0, "0000"), True).recovery_count == 0
    slices = {n: build_nal_unit(0x41, 0, 5, 0, f"{n % 16:04b}") for n in frame_nums}
    assert [n for n in frame_nums if parser.parse_packet(slices[n], False).follows_loss] == expected


def test_header_parsers_accept_arbitrary_bytes():
    rng = np.random.default_rng(0)
    tokens = [b"\0\0\1", b"\0\0\0\5", b"\1", b"\x67", b"\x68", b"\x65", b"\6", b"\xff", b"\x4e"]
    for _ in range(2000):
        data = b"".join(tokens[n] if n < 9 else rng.bytes(n - 8) for n in rng.integers(14, size=16))
        assert h264.HeaderParser(data).parse_packet(data, False).recovery_count != -1
        filtered, _ = h265.filter_packet(data, h265.parse_length_bytes(data))
        assert len(filtered or b"") <= len(data)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["h264.ts", "h264-open-gop.mp4", "h265-open-gop.mp4"])
def test_random_corruption_raises_only_bad_frame(videos, tmp_path, name):
    rng, intact = np.random.default_rng(0), np.fromfile(videos / name, np.uint8)
    for _ in range(8):
        data = intact.copy()
        data[rng.integers(len(data), size=40)] = rng.integers(256, size=40)
        data.tofile(tmp_path / name)
        with suppress(BadFrame):
            times_s = [time_s for time_s, _ in read_all_frames(tmp_path / name)[0]]
            assert times_s == sorted(set(times_s))


def test_invalid_intra_frame_loses_only_itself(videos, tmp_path):
    def zero_one_packet(index, data):
        return bytes(len(data)) if index == 20 else data

    path = rewrite_packets(videos / "mjpeg.avi", tmp_path / "a.avi", zero_one_packet)
    frames, error = read_all_frames(path)
    intact_numbers = [round(time_s * FPS) for time_s, frame in frames if not frame.is_corrupted]
    assert intact_numbers == [*range(20), *range(21, 100)]
    assert format_frame_times([20 / FPS]) in error


@pytest.mark.parametrize("codec", CODECS_WITHOUT_KEYFRAME_FLAG)
def test_codec_without_keyframe_flag_yields_uncorrupted_frames(videos, codec):
    frames, error = read_all_frames(videos / f"{codec}.mov")
    assert ([frame.is_corrupted for _, frame in frames], error) == ([False] * 5, "")
