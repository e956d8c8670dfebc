"""Frame counts and times, in every container that ffmpeg writes, intact and after corruption."""

import os
import shutil
from types import SimpleNamespace

import av
import numpy as np
import pytest

from scenewise.errors import BadFrame
from scenewise.media.recording import VideoReader
from scenewise.media.video.container import VideoContainer
from tests.support.videos import (
    X264_OPTIONS,
    X265_OPTIONS,
    Pattern,
    probe_frame_times,
    read_all_frames,
    run_ffmpeg,
    write_test_patterns,
)

pytestmark = pytest.mark.slow

AUDIO = "-f lavfi -i sine=d=4"
OPEN_GOP = f"{X264_OPTIONS} -x264-params open-gop=1:b-adapt=0"
VARIABLE_RATE = f"-vf select='lt(n,30)+not(mod(n,7))' -fps_mode vfr {X264_OPTIONS}"
FORMATS = {
    "audio.mp4": f"{AUDIO} {X264_OPTIONS}",
    "fragmented.mp4": f"{X264_OPTIONS} -movflags frag_keyframe+empty_moov",
    "open-gop.mov": OPEN_GOP,
    "open-gop.h264": OPEN_GOP,
    "open-gop.avi": OPEN_GOP,
    "variable.mkv": VARIABLE_RATE,
    "variable.ts": VARIABLE_RATE,
    "offset.mkv": f"{X264_OPTIONS} -output_ts_offset 600",
    "wraparound.ts": f"{X264_OPTIONS} -output_ts_offset 95440",
    "longer-audio.mkv": f"-f lavfi -i sine=d=9 {X264_OPTIONS} -c:a pcm_s16le",
    "refresh.mp4": f"{X264_OPTIONS} -bf 0 -intra-refresh 1",
    "matrices.ts": f"{X264_OPTIONS} -slices 3 -flags +ildct -x264-params cqm=jvt",
    "layers.mp4": f"{X265_OPTIONS}:temporal-layers=1",
    "raw.hevc": X265_OPTIONS,
    "raw.mjpeg": "",
    "vp8.webm": "-c:v libvpx -g 25 -cpu-used 8",
    "mpeg2.mpg": f"{AUDIO} -c:v mpeg2video -bf 2",
    "mpeg4.avi": "-c:v mpeg4 -bf 2",
    "default.flv": "",
    "default.wmv": "",
    "metadata.mkv": f"{X264_OPTIONS} -metadata title=caf\udce9 -metadata:s:v title=\udcff",
}
GAPS_S = {"gap.mp4": 60, "gap.ts": 5, "gap-with-audio.ts": 15}


def write_videos(directory):
    """Encode every video of this module, in one ffmpeg process."""
    options_by_name = FORMATS | {
        **dict.fromkeys(("h264.mp4", "h264.mkv", "h264.ts", "h264.m2ts"), X264_OPTIONS),
        **dict.fromkeys(("default.avi", "default.ts"), ""),
        "open-gop.mp4": OPEN_GOP,
        "h265.mp4": X265_OPTIONS,
        "no-b-frames.mp4": f"{X264_OPTIONS} -bf 0",
        "mjpeg.mkv": "-c:v mjpeg",
        "short-clusters.mkv": f"{AUDIO} {X264_OPTIONS} -cluster_time_limit 500",
        "cover.png": "-frames:v 1 -s 32x32",
    }
    patterns = {name: Pattern(options) for name, options in options_by_name.items()}
    for name in ("time-lapse.ts", "time-lapse.mp4"):
        patterns[name] = Pattern(seconds=1200, rate="1/30")
    for name, gap_s in GAPS_S.items():
        audio = "-f lavfi -i sine=d=17:r=8000 -c:a aac" if "audio" in name else ""
        delay = f"-vf setpts='PTS+gte(N,25)*{gap_s}/TB' -fps_mode vfr"
        patterns[name] = Pattern(f"{audio} {delay} {X264_OPTIONS} -bf 0", seconds=2)
    for name, options, offset_s in (("forward", X264_OPTIONS, 0), ("backward", X265_OPTIONS, 120)):
        large = f"{options} -s 320x192 -output_ts_offset {120 - offset_s}"
        patterns[f"{name}-1.ts"] = Pattern(f"{options} -output_ts_offset {offset_s}", seconds=2)
        patterns[f"{name}-2.ts"] = Pattern(large, seconds=2)
    write_test_patterns(patterns, directory)


@pytest.fixture(scope="module")
def videos(build_shared):
    return build_shared("timeline-videos", write_videos)


def assert_intact(path, expected_s=None):
    """Check that every frame is uncorrupted, on time and identical after a seek. Return them all.

    The expected times default to ffprobe's.
    """
    frames, error = read_all_frames(path)
    times_s = np.array([time_s for time_s, _ in frames])
    if expected_s is None:
        expected_s = probe_frame_times(path)
        if path.suffix == ".avi":  # it has only decoding times, so ffprobe's times start late
            expected_s -= expected_s[0]
    assert (len(times_s), error) == (len(expected_s), "")
    assert np.nan_to_num(abs(times_s - expected_s)).max() < 1e-4
    assert not any(frame.is_corrupted for _, frame in frames)
    with VideoReader(path, threads=1) as video:
        assert video.duration_s == pytest.approx(times_s[-1] + 1 / video.fps)
        for index in np.random.default_rng(0).integers(len(frames), size=8):
            pairs = zip(frames[index:][:4], video.read_frames(times_s[index]), strict=False)
            for (time_s, frame), (actual_s, actual) in pairs:
                assert (actual_s, actual.is_corrupted) == (time_s, False)
                assert np.array_equal(actual.pixels, frame.pixels)
    return frames


@pytest.mark.parametrize("name", FORMATS)
def test_frame_times_match_ffprobe(videos, name):
    assert_intact(videos / name)


@pytest.mark.parametrize("name", ["h264.mp4", "open-gop.mp4", "h265.mp4"])
def test_frames_trimmed_by_edit_list_are_skipped(videos, tmp_path, name):
    run_ffmpeg("-ss", "1.6", "-i", videos / name, "-c", "copy", tmp_path / name)
    _, actual = assert_intact(tmp_path / name, np.arange(60) / 25)[0]
    _, expected = read_all_frames(videos / name)[0][40]
    np.testing.assert_array_equal(actual.pixels, expected.pixels)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_clock_jump_is_removed_and_frame_size_may_change(videos, tmp_path, direction):
    parts = [(videos / f"{direction}-{index}.ts").read_bytes() for index in (1, 2)]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    frames = assert_intact(path, np.arange(100) / 25)
    assert [frame.width for _, frame in frames] == [160] * 50 + [320] * 50


@pytest.mark.parametrize("name", GAPS_S)
def test_real_gap_is_preserved(videos, name):
    frames = assert_intact(videos / name)
    assert frames[25][0] - frames[24][0] == pytest.approx(GAPS_S[name] + 0.04)


@pytest.mark.parametrize("name", ["time-lapse.ts", "time-lapse.mp4"])
def test_time_lapse_intervals_are_preserved(videos, name):
    assert_intact(videos / name, np.arange(40) * 30.0)


def test_cover_art_is_not_selected_as_video_stream(videos, tmp_path):
    inputs = ["-i", videos / "cover.png", "-i", videos / "h264.mp4", *AUDIO.split()]
    cover = "-c:v copy -disposition:0 attached_pic -map 0 -map".split()
    run_ffmpeg(*inputs, *cover, "1", tmp_path / "video.mp4", *cover, "2", tmp_path / "audio.mp4")
    assert len(assert_intact(tmp_path / "video.mp4")) == 100
    with pytest.raises(BadFrame, match="audio and cover art"):
        VideoReader(tmp_path / "audio.mp4")


@pytest.mark.parametrize(
    "name", ["default.avi", "default.flv", "default.ts", "default.wmv", "fragmented.mp4"]
)
def test_truncated_file_is_reported(videos, tmp_path, name):
    path = shutil.copy(videos / name, tmp_path)
    os.truncate(path, (videos / name).stat().st_size * 6 // 10 | 1)
    frames, error = read_all_frames(path)
    assert "truncated" in error and 30 < len(frames) < 70


@pytest.mark.parametrize("name", ["h264.ts", "h264.m2ts"])
def test_zero_padding_neither_mimics_nor_hides_truncation(videos, tmp_path, name):
    size, times_s = (videos / name).stat().st_size, probe_frame_times(videos / name)
    for padding_bytes in (1, 9_000_001):
        path = shutil.copy(videos / name, tmp_path)
        os.truncate(path, size + padding_bytes)
        assert_intact(path, times_s)
        os.truncate(path, size - 100)
        os.truncate(path, size + padding_bytes)
        assert "truncated" in read_all_frames(path)[1]


def test_matroska_file_without_final_frames_is_reported(videos, tmp_path):
    path = shutil.copy(videos / "h264.mkv", tmp_path)
    os.truncate(path, (videos / "h264.mkv").stat().st_size * 95 // 100)
    frames, error = read_all_frames(path)
    assert "truncated" in error and 90 < len(frames) < 100


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts"])
def test_outlier_timestamp_does_not_shift_other_frames(videos, tmp_path, name):
    path = tmp_path / name
    with av.open(str(videos / "no-b-frames.mp4")) as source, av.open(str(path), "w") as destination:
        stream = destination.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(list(source.demux())[:-1]):
            packet.pts += (index == 20) * 60 * packet.time_base.denominator
            packet.stream = stream
            destination.mux(packet)
    times_s = [time_s for time_s, _ in read_all_frames(path)[0]]
    np.testing.assert_allclose(times_s, np.arange(100) / 25, atol=1e-3)
    with VideoReader(path) as video:
        assert video.duration_s == pytest.approx(4)


def test_stream_that_starts_midway_causes_no_error(videos):
    """PyAV's IndexError in that case depends on uninitialized memory, so it is simulated."""
    with VideoContainer(videos / "h264.ts") as container:
        packets = container.input.demux()

        def demux():
            yield from packets
            raise IndexError("list index out of range")

        container.input = SimpleNamespace(demux=demux)
        assert (len(list(container.read_packets())), container.ended_with_error) == (100, False)


@pytest.mark.parametrize("name", ["short-clusters.mkv", "mjpeg.mkv", "fragmented.mp4"])
def test_zeroed_range_inside_file_is_reported(videos, tmp_path, name):
    assert not read_all_frames(videos / name)[1]
    data = np.fromfile(videos / name, np.uint8)
    data[len(data) * 2 // 5 : len(data) * 3 // 5] = 0
    data.tofile(path := tmp_path / name)
    frames, error = read_all_frames(path)
    assert 0 < len(frames) < 100
    assert "lost" in error or "truncated" in error, error
