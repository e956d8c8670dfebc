import errno
import itertools
import json
import os
from contextlib import closing
from threading import Event

import cv2
import numpy as np
import pytest

from scenewise.imaging.frame import Frame
from scenewise.runtime.outputs.recorder import FrameSampler, Recorder, RecordingWriter
from scenewise.transport.frame_message import FrameMessage
from scenewise.transport.label_message import LabelMessage
from tests.support.loopback import build_raw_message, wait_until


def read_recorded_labels(directory):
    """Return the complete lines of all segments, parsed and in order."""
    texts = (path.read_text() for path in sorted(directory.glob("*.jsonl")))
    return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]


def send_frames(sender, reader, image, frame_count, camera="front"):
    """Send frames one at a time, and yield the label message of each."""
    for frame in range(frame_count):
        sender.send(build_raw_message(image, camera, frame=frame))
        yield reader.receive_matching(frame=frame)


def test_every_label_and_sampled_frames_are_recorded(rig, model_path, scene, tmp_path):
    rig.start_service(model_path, record=str(tmp_path / "flight"))
    published = list(send_frames(*rig.connect_peers(), scene[1], 20, camera="../up"))
    rig.close()
    recorded = [line for line in read_recorded_labels(tmp_path / "flight") if line["best"]]
    file_names = [line.pop("file") for line in recorded]
    assert recorded == published
    assert file_names[0] and not any(file_names[1:])
    assert cv2.absdiff(cv2.imread(str(tmp_path / "flight" / file_names[0])), scene[1]).mean() < 5
    assert [path.name for path in tmp_path.iterdir()] == ["flight"]
    assert read_recorded_labels(tmp_path / "flight")[-1]["reason"] == "stopped"


def test_sampler_favors_unknown_and_changed_labels():
    def count_sampled(get_fields):  # of 300 frames at 10 Hz
        sampler = FrameSampler()
        return sum(
            sampler.should_record(LabelMessage(monotonic_ns=index * 10**8, **get_fields(index)))
            for index in range(300)
        )

    assert count_sampled(lambda index: {"status": "ok", "label": "coast"}) == 3
    assert count_sampled(lambda index: {"status": "unknown"}) == 30
    assert count_sampled(lambda index: {"status": "ok", "label": str(index // 20)}) == 15
    assert count_sampled(lambda index: {"status": "ok", "label": str(index)}) == 60


@pytest.mark.slow
def test_size_limit_holds_across_restarts_and_spares_other_files(tmp_path):
    (tmp_path / "unrelated.jpg").write_bytes(b"unrelated")
    frame = FrameMessage("front", memoryview(bytes(5000)))
    for run_index in range(3):
        with closing(RecordingWriter(tmp_path, 100_000)) as writer:
            for index in range(500):
                message = LabelMessage(frame=run_index * 500 + index)
                writer.add(message, None if index % 20 else frame)
        assert 70_000 < sum(path.stat().st_size for path in tmp_path.glob("scenewise-*")) <= 100_000
    frames = [line["frame"] for line in read_recorded_labels(tmp_path)]
    assert frames == list(range(frames[0], 1500))
    assert (tmp_path / "unrelated.jpg").read_bytes() == b"unrelated"


def test_image_is_synced_before_its_line_and_every_segment_is_synced(tmp_path, monkeypatch):
    synced_sizes = {}  # by inode, at the last fsync

    def check_and_record_fsync(descriptor):
        for line in read_recorded_labels(tmp_path):
            image_stat = (tmp_path / line["file"]).stat()
            assert synced_sizes.get(image_stat.st_ino) == image_stat.st_size
        synced_sizes[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size

    monkeypatch.setattr(os, "fsync", check_and_record_fsync)
    with closing(RecordingWriter(tmp_path, 50_000)) as writer:
        for _ in range(40):
            writer.add(LabelMessage(), FrameMessage("front", memoryview(bytes(100))))
        writer.sync()
    assert len(read_recorded_labels(tmp_path)) == 40 and len(list(tmp_path.glob("*.jsonl"))) > 1
    assert all(
        synced_sizes[stat.st_ino] == stat.st_size for stat in map(os.stat, tmp_path.iterdir())
    )


def test_partial_image_from_power_cut_is_deleted_for_space(tmp_path, monkeypatch):
    partial_paths = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: partial_paths.extend(tmp_path.glob(".*")))
    with closing(RecordingWriter(tmp_path, 10_000)) as writer:
        writer.add(LabelMessage(), FrameMessage("front", memoryview(bytes(100))))
    partial_paths[0].write_bytes(bytes(10_000))
    with closing(RecordingWriter(tmp_path, 10_000)) as writer:
        writer.add(LabelMessage(), None)
    assert not partial_paths[0].exists()


def test_full_disk_stops_recording_but_not_labelling(
    rig, model_path, scene, tmp_path, monkeypatch, caplog
):
    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail_fsync)
    rig.start_service(model_path, record=str(tmp_path))
    peers = rig.connect_peers()
    wait_until(lambda: str(tmp_path) in caplog.text and os.strerror(errno.ENOSPC) in caplog.text)
    assert len(list(send_frames(*peers, scene[1], 5))) == 5


@pytest.fixture
def short_intervals(monkeypatch, caplog):
    caplog.set_level("INFO")
    for name in ("_WRITE_INTERVAL_S", "_RETRY_INTERVAL_S"):
        monkeypatch.setattr(f"scenewise.runtime.outputs.recorder.{name}", 0.005)


def publish_until(recorder, condition, camera="front"):
    def publish_and_check():
        message = LabelMessage(camera=camera, monotonic_ns=next(timestamps_ns))
        recorder.publish(message, FrameMessage(camera, memoryview(bytes(100))))
        return condition()

    timestamps_ns = itertools.count(0, 10**11)  # far enough apart for every frame to be sampled
    wait_until(publish_and_check)


def test_recording_resumes_once_disk_has_space(tmp_path, monkeypatch, caplog, short_intervals):
    def fail_fsync(descriptor):
        failures.append(descriptor)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    failures = []
    with closing(Recorder(tmp_path, 10**6)) as recorder:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail_fsync)
            publish_until(recorder, lambda: len(failures) > 10)
        publish_until(recorder, lambda: "resumed" in caplog.text)
        publish_until(recorder, lambda: any(tmp_path.glob("*-rear-*.jpg")), "rear")
    assert caplog.text.count(os.strerror(errno.ENOSPC)) == 1
    assert all(path.stat().st_size for path in sorted(tmp_path.glob("*.jsonl"))[:-1])


def test_second_recorder_waits_for_directory_lock(tmp_path, caplog, short_intervals):
    with closing(Recorder(tmp_path, 10**6)) as first:
        publish_until(first, lambda: read_recorded_labels(tmp_path))
        with closing(Recorder(tmp_path, 10**6)) as second:
            publish_until(second, lambda: "--record" in caplog.text, "rear")
            assert {line["camera"] for line in read_recorded_labels(tmp_path)} == {"front"}
            first.close()
            publish_until(second, lambda: "resumed" in caplog.text, "rear")
    assert read_recorded_labels(tmp_path)[-1]["camera"] == "rear"


def test_hung_disk_delays_no_label(rig, model_path, scene, tmp_path, monkeypatch):
    hung, released = Event(), Event()
    monkeypatch.setattr(os, "fsync", lambda descriptor: (hung.set(), released.wait()))
    rig.start_service(model_path, record=str(tmp_path))
    rig.callback(released.set)
    peers = rig.connect_peers()
    wait_until(hung.is_set)
    assert len(list(send_frames(*peers, scene[1], 50))) == 50


def test_oversized_frame_is_skipped_but_its_label_recorded(tmp_path):
    too_wide = Frame(np.zeros((1, 70_000), np.uint8))
    with closing(RecordingWriter(tmp_path, 10_000)) as writer:
        for payload in (too_wide, memoryview(bytes(6000))):
            writer.add(LabelMessage(), FrameMessage("front", payload))
    assert [line["file"] for line in read_recorded_labels(tmp_path)] == [None, None]


def test_queue_overflow_drops_labels_and_warns_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("scenewise.runtime.outputs.recorder._MAX_QUEUED_LABELS", 5)
    monkeypatch.setattr("scenewise.runtime.outputs.recorder._WRITE_INTERVAL_S", 600)
    with closing(Recorder(tmp_path, 10**6)) as recorder:
        for frame in range(20):
            recorder.publish(LabelMessage(frame=frame), None)
    recorded = wait_until(lambda: read_recorded_labels(tmp_path))
    assert [line["frame"] for line in recorded] == list(range(5))
    assert [record.module for record in caplog.records].count("recorder") == 1
