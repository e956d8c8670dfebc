"""Reads frames from sources and passes them to a callback as frame messages."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from threading import Event, Thread

from scenewise.sources.factory import Source
from scenewise.transport.frame_message import FrameMessage

FrameCallback = Callable[[FrameMessage], None]

_JOIN_TIMEOUT_S = 0.3


def play_source(source: Source, camera: str, on_frame: FrameCallback, stop_event: Event) -> None:
    """Call `on_frame` with each frame of `source`, until it ends or `stop_event` is set."""
    with closing(source.read_frames(camera, stop_event)) as frames:
        for frame_index, (frame, delay_ns, loop_index) in enumerate(frames):
            if stop_event.is_set():
                return
            message = FrameMessage(camera, frame, frame_index, time.time_ns() - delay_ns)
            message.is_corrupted, message.loop_index = frame.is_corrupted, loop_index
            on_frame(message)


@contextmanager
def play_sources_in_background(
    sources: Mapping[str, Source], on_frame: FrameCallback
) -> Iterator[None]:
    """Play each camera's source on a separate thread until the `with` block exits."""
    stop_event = Event()
    threads = []
    for name, source in sources.items():
        arguments = source, name, on_frame, stop_event
        threads.append(Thread(target=play_source, args=arguments, name=name, daemon=True))
        threads[-1].start()
    try:
        yield
    finally:
        stop_event.set()
        deadline_s = time.monotonic() + _JOIN_TIMEOUT_S
        for thread in threads:  # a thread that is blocked in a driver is abandoned
            thread.join(deadline_s - time.monotonic())
