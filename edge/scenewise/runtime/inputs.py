"""Collects frames from all inputs, so that only the newest of each camera has to be decoded."""

import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import zmq

from scenewise.errors import BadFrame
from scenewise.transport.frame_message import MAX_FRAME_BYTES, FrameMessage
from scenewise.transport.reconnecting_socket import ReconnectingSocket
from scenewise.transport.socket_factory import SocketFactory

_Parts = list[memoryview]  # of a ZeroMQ multipart message

_QUEUE_LENGTH = 64  # frames buffered for each sender during labelling
_MAX_DRAIN_NS = 20_000_000  # so that a sender that never pauses cannot starve the loop
_MIN_RECONNECT_NS = 100_000_000  # a sender cannot reconnect within a shorter gap between frames
# ZeroMQ enforces `maxmsgsize` by disconnecting, which loses the next frame and blocks a REQ
# sender. So it is only a fallback, well above the limit that `FrameMessage.unpack` enforces.
_SOCKET_OPTIONS = {"rcvhwm": _QUEUE_LENGTH, "maxmsgsize": 2 * MAX_FRAME_BYTES}
_NOBLOCK, _POLLIN, _EVENTS = int(zmq.NOBLOCK), int(zmq.POLLIN), zmq.EVENTS


class FrameInputs:
    """The `--frames` and `--listen` sockets, and queues for frames from this process's threads.

    `plain` disables CURVE. `on_bad_frame` is called with the error for each invalid message.
    """

    def __init__(
        self,
        factory: SocketFactory,
        frame_endpoints: Sequence[str],
        listen_endpoint: str | None,
        plain: bool,
        on_bad_frame: Callable[[Exception], None],
    ) -> None:
        self._on_bad_frame = on_bad_frame
        self._subscribers = [
            factory.subscribe(endpoint, b"", plain, **_SOCKET_OPTIONS)
            for endpoint in frame_endpoints
        ]
        self._listener = None
        if listen_endpoint:  # a ROUTER, because a REP socket cannot distinguish its senders
            self._listener = factory.bind(zmq.ROUTER, listen_endpoint, plain, **_SOCKET_OPTIONS)
        # One queue for each camera, so that a fast camera cannot evict another's frames.
        self._local_queues: defaultdict[str, deque[FrameMessage]] = defaultdict(
            lambda: deque(maxlen=_QUEUE_LENGTH)
        )
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._last_drain_ns = dict.fromkeys(self._subscribers, 0)

    def register(self, poller: zmq.Poller) -> None:
        """Register every input with `poller`, whose results are the argument of `drain`."""
        sockets = [subscriber.socket for subscriber in self._subscribers]
        for source in (*sockets, self._listener, self._wakeup_reader.fileno()):
            if source is not None:
                poller.register(source, zmq.POLLIN)

    def put(self, message: FrameMessage) -> None:
        """Queue a frame from a local source. Thread-safe."""
        self._local_queues[message.camera].append(message)
        self.wake()

    def wake(self) -> None:
        """Interrupt the poll. Safe to call from any thread or from a signal handler."""
        with suppress(OSError):  # a wakeup is already pending, or the runtime has stopped
            self._wakeup_writer.send(b"!")

    def drain(self, ready: dict[object, int]) -> dict[str, list[FrameMessage]]:
        """Return the frames queued on the `ready` inputs, by camera and oldest first."""
        messages: list[FrameMessage] = []
        for subscriber in self._subscribers:
            if subscriber.socket in ready:
                messages += self._drain_subscriber(subscriber)
        if self._listener and self._listener in ready:
            messages += self._drain_socket(self._listener, connection_id=0)
        if self._wakeup_reader.fileno() in ready:
            self._wakeup_reader.recv(4096)
            for queue in list(self._local_queues.values()):
                messages += [queue.popleft() for _ in range(len(queue))]
        messages_by_camera: dict[str, list[FrameMessage]] = {}
        for message in messages:
            messages_by_camera.setdefault(message.camera, []).append(message)
        return messages_by_camera

    def maintain(self) -> None:
        """Restore lost connections to PUB senders. Call several times a second."""
        for subscriber in self._subscribers:
            self._maintain_subscriber(subscriber)

    def reconnect(self) -> None:
        """Reconnect to each PUB sender, which drops the frames queued at both ends."""
        for subscriber in self._subscribers:
            subscriber.reconnect()

    def close(self) -> None:
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def _maintain_subscriber(self, subscriber: ReconnectingSocket) -> None:
        if subscriber.maintain():
            cause = f"invalid data, or far more than the limit of {MAX_FRAME_BYTES:,} bytes"
            self._on_bad_frame(BadFrame(f"{subscriber.endpoint} sent {cause}."))

    def _drain_subscriber(self, subscriber: ReconnectingSocket) -> list[FrameMessage]:
        now_ns = time.monotonic_ns()
        if now_ns - self._last_drain_ns[subscriber] > _MIN_RECONNECT_NS:
            self._maintain_subscriber(subscriber)  # updates `connection_count` after a reconnect
        self._last_drain_ns[subscriber] = now_ns
        return self._drain_socket(subscriber.socket, subscriber.connection_count)

    def _drain_socket(self, source: zmq.Socket, connection_id: int) -> list[FrameMessage]:
        """Return the valid messages queued on `source`, reading for at most _MAX_DRAIN_NS."""
        messages: list[FrameMessage] = []
        deadline_ns = time.monotonic_ns() + _MAX_DRAIN_NS
        while True:
            try:
                part = source.recv(_NOBLOCK, copy=False)
            except zmq.Again:  # ZeroMQ has discarded the message since the poll
                return messages
            parts = [part.buffer]
            while part.more:
                part = source.recv(copy=False)
                parts.append(part.buffer)
            try:
                is_request = source is self._listener
                sender, parts = _reply_to_request(source, parts) if is_request else (source, parts)
                messages.append(FrameMessage.unpack(parts, sender, connection_id))
            except BadFrame as error:
                self._on_bad_frame(error)
            # Reading EVENTS is faster than catching zmq.Again, which matters for latency.
            if not int(source.get(_EVENTS)) & _POLLIN or time.monotonic_ns() > deadline_ns:
                return messages


def _reply_to_request(listener: zmq.Socket, parts: _Parts) -> tuple[object, _Parts]:
    """Reply OK, and return the sender's identity and the request's body.

    Even an invalid request gets a reply, because a REQ sender blocks until it receives one.
    """
    for index, part in enumerate(parts):
        if not part:  # the empty delimiter that ends the routing envelope
            listener.send_multipart([*parts[: index + 1], b"OK"])
            return bytes(parts[0]), parts[index + 1 :]
    raise BadFrame("A message to --listen is not a request. Send from a REQ socket.")
