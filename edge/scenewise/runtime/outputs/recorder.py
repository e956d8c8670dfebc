"""Records every label and a sample of the frames, for post-flight analysis and retraining."""

import fcntl
import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Event, Semaphore, Thread
from typing import BinaryIO
from urllib.parse import quote

from scenewise.common.atomic_write import write_atomic
from scenewise.errors import BadFrame, ScenewiseError
from scenewise.media.recorder_names import RECORDER_FILE
from scenewise.transport import MAX_CAMERAS
from scenewise.transport.frame_message import FrameMessage
from scenewise.transport.label_message import LabelMessage

log = logging.getLogger(__name__)

# The minimum interval between one camera's recorded frames, depending on its decision.
CHANGED_INTERVAL_S, UNKNOWN_INTERVAL_S, STEADY_INTERVAL_S = 0.5, 1.0, 10.0
_JPEG_QUALITY = 92
_WRITE_INTERVAL_S = 0.25
_RETRY_INTERVAL_S = 5.0
_MAX_QUEUED_LABELS, _MAX_QUEUED_FRAMES = 20_000, 8
_MAX_SEGMENT_BYTES = 10**7


class Recorder:
    """An `Output` that queues messages, and writes them to `directory` on a background thread."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._queue: deque[tuple[LabelMessage, FrameMessage | None]] = deque()
        self._frame_slots = Semaphore(_MAX_QUEUED_FRAMES)
        self._sampler = FrameSampler()
        self._has_overflowed = False
        self._stop_event = Event()
        self._thread = Thread(target=self._write_loop, args=(directory, max_bytes), daemon=True)
        self._thread.start()

    def set_models(self, models: object) -> None:
        """Do nothing, because each message contains its model's ID."""

    def publish(self, message: LabelMessage, frame: FrameMessage | None) -> None:
        """Queue `message`, with `frame` if it is sampled. A full queue drops them."""
        if self._stop_event.is_set():
            return
        if len(self._queue) >= _MAX_QUEUED_LABELS:
            if not self._has_overflowed:
                log.warning("The disk is too slow, so the recording has gaps. Use a faster one.")
            self._has_overflowed = True
            return
        is_sampled = frame and self._sampler.should_record(message)
        has_slot = is_sampled and self._frame_slots.acquire(blocking=False)
        self._queue.append((message, frame if has_slot else None))

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join(0.3)

    def _write_loop(self, directory: Path, max_bytes: int) -> None:
        """Record until closed. After an error, discard the queue and retry."""
        has_failed = False
        while True:
            try:
                with (
                    _lock_directory(directory),
                    closing(RecordingWriter(directory, max_bytes)) as writer,
                ):
                    is_stopping = False
                    while not is_stopping:
                        is_stopping = self._stop_event.wait(_WRITE_INTERVAL_S)
                        is_idle = not self._queue
                        for message, frame in self._drain_queue():
                            writer.add(message, frame)
                        writer.sync()
                        if has_failed and not is_idle:  # an empty write succeeds on a full disk
                            has_failed = False
                            log.info("Recording to %s has resumed.", directory)
                return
            except OSError as error:
                cause = f"{error.strerror}. Free some space or choose another directory."
            except ScenewiseError as error:
                cause = str(error)
            if not has_failed:
                text = "Recording to %s has stopped (retrying every %g s): %s Labelling continues."
                log.error(text, directory, _RETRY_INTERVAL_S, cause)
            has_failed = True
            deque(self._drain_queue(), maxlen=0)
            if self._stop_event.wait(_RETRY_INTERVAL_S):
                return

    def _drain_queue(self) -> Iterator[tuple[LabelMessage, FrameMessage | None]]:
        for _ in range(len(self._queue)):
            message, frame = self._queue.popleft()
            if frame:
                self._frame_slots.release()
            yield message, frame


@contextmanager
def _lock_directory(path: Path) -> Iterator[None]:
    """Create and lock `path`. Two recorders in one directory would delete each other's files."""
    path.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ScenewiseError(
                "Another runtime is recording there. Give each its own --record directory."
            ) from None
        except OSError:
            pass  # NFS cannot lock a directory
        yield
    finally:
        os.close(descriptor)


class FrameSampler:
    """Selects the frames to record, most often when a label has changed or is `unknown`."""

    def __init__(self) -> None:
        self._last_recorded: dict[str | None, LabelMessage] = {}

    def should_record(self, message: LabelMessage) -> bool:
        """Return whether to record the frame of `message`. If so, it starts the next interval."""
        if previous := self._last_recorded.get(message.camera):
            if (decisions := message.get_decisions()) != previous.get_decisions():
                interval_s = CHANGED_INTERVAL_S
            elif ("unknown", None) in decisions:
                interval_s = UNKNOWN_INTERVAL_S
            else:
                interval_s = STEADY_INTERVAL_S
            if (message.monotonic_ns or 0) - (previous.monotonic_ns or 0) < interval_s * 1e9:
                return False
        elif len(self._last_recorded) >= 2 * MAX_CAMERAS:
            self._last_recorded.clear()
        self._last_recorded[message.camera] = message
        return True


class RecordingWriter:
    """Writes JPEGs and JSON Lines segments to `directory`, within a total of `max_bytes`.

    To make space, it deletes the oldest files that match RECORDER_FILE. Files are numbered rather
    than timestamped, because an embedded board's wall clock can jump.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._segment_bytes = min(_MAX_SEGMENT_BYTES, max_bytes // 10)
        existing = sorted(
            (int(match[1]), path)
            for path in directory.iterdir()
            if (match := RECORDER_FILE.fullmatch(path.name))
        )
        self._sequence_number = existing[-1][0] if existing else 0
        self._closed_files = deque((path, path.stat().st_size) for _, path in existing)
        self._used_bytes = sum(size for _, size in self._closed_files)
        self._segment = self._open_segment()

    def add(self, message: LabelMessage, frame: FrameMessage | None) -> None:
        """Write `frame`, if any, and then `message` with that file's name under the key `file`."""
        file_name = self._write_frame(message, frame) if frame else None
        line = f"{message.to_json(file=file_name)}\n".encode()
        if self._segment.tell() >= self._segment_bytes:
            self.sync()
            self.close()
            self._segment = self._open_segment()
        self._reserve_space(len(line))
        self._segment.write(line)

    def sync(self) -> None:
        """Flush the current segment to disk, so that it survives a power loss."""
        self._segment.flush()
        os.fsync(self._segment.fileno())

    def close(self) -> None:
        """Close the current segment, and delete it if it is empty."""
        if self._segment.closed:  # opening the next segment failed
            return
        path = Path(self._segment.name)
        self._closed_files.append((path, self._segment.tell()))
        try:
            self._segment.close()
        finally:
            with suppress(OSError):
                if not path.stat().st_size:  # each retry on a full disk would leave one
                    path.unlink()

    def _write_frame(self, message: LabelMessage, frame: FrameMessage) -> str | None:
        """Write `frame` as a JPEG and return its file name, or None if it is too large."""
        try:
            data = frame.to_jpeg(_JPEG_QUALITY)
        except BadFrame:
            return None
        if len(data) > self._max_bytes // 2:
            return None
        tags = (frame.camera, message.label or message.status)
        suffix = "".join(f"-{quote(tag, safe='')[:80]}" for tag in tags)
        path = self._allocate_path(f"{suffix}.jpg")
        self._reserve_space(len(data))
        write_atomic(path, bytes(data))  # complete and synced before a segment refers to it
        self._closed_files.append((path, len(data)))
        return path.name

    def _open_segment(self) -> BinaryIO:
        return self._allocate_path(".jsonl").open("xb")

    def _allocate_path(self, suffix: str) -> Path:
        self._sequence_number += 1
        return self._directory / f"scenewise-{self._sequence_number:09d}{suffix}"

    def _reserve_space(self, byte_count: int) -> None:
        """Account for `byte_count` more bytes, and delete the oldest files until they fit."""
        self._used_bytes += byte_count
        while self._used_bytes > self._max_bytes and self._closed_files:
            oldest_path, oldest_bytes = self._closed_files.popleft()
            oldest_path.unlink(missing_ok=True)
            self._used_bytes -= oldest_bytes
