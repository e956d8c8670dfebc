"""Publishes a source's frames on a ZeroMQ socket, for a runtime in another process."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from threading import Event

import zmq

from scenewise.common.config_parser import check_range
from scenewise.sources.factory import open_source
from scenewise.sources.files import FileSource
from scenewise.sources.playback import play_source
from scenewise.transport import FRAMES_ENDPOINT, TIMEOUT_S
from scenewise.transport.frame_message import FrameMessage, validate_camera_name
from scenewise.transport.socket_factory import SocketFactory

log = logging.getLogger(__name__)

_QUEUE_LENGTH = 4  # frames buffered for a slow link; more would only arrive late
_LINGER_MS = 3000  # time to send the last frames of a file


@dataclass(frozen=True, kw_only=True)
class PublisherConfig:
    """The settings of `scenewise camera`. The constructor checks their ranges."""

    camera_name: str = "camera0"
    endpoint: str = FRAMES_ENDPOINT
    loop: bool = False
    fps: float | None = None  # for files; None uses their own rate
    jpeg_quality: int | None = None  # None sends frames without compressing them
    max_delay_s: float = TIMEOUT_S  # a live source that lags more is reopened; 0 disables this
    topic: str | None = None
    keys: str | None = None
    insecure: bool = False

    def __post_init__(self) -> None:
        if self.fps is not None:
            check_range("--fps", self.fps, 0.001, 100_000)
        if self.jpeg_quality is not None:
            check_range("--jpeg", self.jpeg_quality, 1, 100)
        check_range("--late-after", self.max_delay_s, 0, 3600)


def publish_source(spec: str, config: PublisherConfig, on_connected: Callable[[], None]) -> int:
    """Publish the source `spec` until it ends, and return the number of unreadable files.

    It first waits for a subscriber, and calls `on_connected` before it reads the first frame.
    """
    name = validate_camera_name(config.camera_name)
    source = open_source(spec, config.loop, config.fps, config.max_delay_s, config.topic)
    with closing(SocketFactory(config.keys, config.insecure)) as factory:
        socket = factory.bind(zmq.XPUB, config.endpoint, sndhwm=_QUEUE_LENGTH, maxmsgsize=4096)
        # ZeroMQ drops messages until a subscriber connects, which could lose a whole short file.
        if not socket.poll(1000):
            log.info("Waiting for `scenewise run` to connect to %s", config.endpoint)
            socket.poll()
        log.info("Sending camera %r on %s", name, config.endpoint)

        def send_frame(message: FrameMessage) -> None:
            socket.send_multipart(message.pack(config.jpeg_quality))
            while socket.poll(0):  # discard subscription notices, which would accumulate
                socket.recv()

        on_connected()
        play_source(source, name, send_frame, Event())
        socket.linger = _LINGER_MS
    return len(source.unreadable_paths) if isinstance(source, FileSource) else 0
