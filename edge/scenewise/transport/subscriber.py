"""The label client. It returns only current messages, and `no_signal` when they have expired."""

import logging
import os
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing
from math import inf
from threading import Condition, Event, Thread

from scenewise.errors import ScenewiseError
from scenewise.transport import LABELS_ENDPOINT, MAX_CAMERAS, TIMEOUT_S
from scenewise.transport.delay import DelayEstimator
from scenewise.transport.label_message import LabelMessage, ModelResult, encode_topic
from scenewise.transport.reconnecting_socket import ReconnectingSocket
from scenewise.transport.socket_factory import SocketFactory

log = logging.getLogger(__name__)

_POLL_TIMEOUT_MS = 100
_MAX_BATCH_SIZE = 10_000
_NO_SIGNAL_INTERVAL_S = TIMEOUT_S / 4
_STALL_THRESHOLD_S = TIMEOUT_S
_BACKLOG_NS = TIMEOUT_S * 1e9


def subscribe(
    endpoint: str = LABELS_ENDPOINT,
    camera: str | None = None,
    keys: str | os.PathLike[str] | None = None,
) -> "Subscription":
    """Return an iterator over the label messages of `camera`, or of all cameras.

    Each item is a camera's newest message. If that has expired, or the runtime is unreachable,
    the item has the status `no_signal`; labels resume when the runtime returns. `keys` is a
    directory from `scenewise keys`.
    """
    factory = SocketFactory(keys)
    try:
        return Subscription(factory, endpoint, camera)
    except ScenewiseError:
        factory.close()
        raise


class Subscription(Iterator[LabelMessage], AbstractContextManager["Subscription"]):
    """An iterator of `LabelMessage`. `close`, leaving `with` or garbage collection ends it."""

    def __init__(self, factory: SocketFactory, endpoint: str, camera: str | None) -> None:
        connection = factory.subscribe(endpoint, encode_topic(camera))
        self._buffer = _LatestMessageBuffer(camera)
        # A background thread reads continuously, so that a slow caller causes no backlog.
        Thread(target=_receive_loop, args=(factory, connection, self._buffer), daemon=True).start()
        self.close = weakref.finalize(self, self._buffer.close)

    def receive(self, timeout_s: float = inf) -> LabelMessage | None:
        """Return the next message, or None after `timeout_s`. With 0, it does not block."""
        return self._buffer.pop(time.monotonic() + timeout_s)

    def __next__(self) -> LabelMessage:
        if message := self.receive():
            return message
        raise StopIteration

    def __exit__(self, *exception: object) -> None:
        self.close()


class _LatestMessageBuffer:
    """Holds each camera's newest unread message and its local expiry time. Thread-safe.

    The key None stands for the runtime itself, until a message names a camera.
    """

    def __init__(self, camera: str | None) -> None:
        self.closed = Event()
        self._condition = Condition()
        self._unread: dict[str | None, LabelMessage] = {}
        self._last_received: dict[str | None, LabelMessage] = {}
        self._expires_s = {camera: time.monotonic() + TIMEOUT_S}  # least recently updated first

    def put(self, messages_with_expiry_s: Iterable[tuple[LabelMessage, float]]) -> None:
        with self._condition:
            for message, expires_s in messages_with_expiry_s:
                if message.camera is not None:
                    self._remove_camera(None)
                self._unread[message.camera] = self._last_received[message.camera] = message
                self._expires_s.pop(message.camera, None)
                self._expires_s[message.camera] = expires_s
                if len(self._expires_s) > 2 * MAX_CAMERAS:
                    self._remove_camera(next(iter(self._expires_s)))
            self._condition.notify_all()

    def pop(self, deadline_s: float) -> LabelMessage | None:
        """Return an unread or `no_signal` message, or None at `deadline_s` or once closed."""
        with self._condition:
            while not self.closed.is_set():
                now_s = time.monotonic()
                for camera, expires_s in self._expires_s.items():
                    if expires_s <= now_s:
                        self._expires_s[camera] = now_s + _NO_SIGNAL_INTERVAL_S
                        self._unread[camera] = self._build_expired_message(camera)
                if self._unread:
                    return self._unread.pop(next(iter(self._unread)))
                if now_s >= deadline_s:
                    break
                self._condition.wait(min(deadline_s, *self._expires_s.values()) - now_s)
        return None

    def close(self) -> None:
        with self._condition:
            self.closed.set()
            self._condition.notify_all()

    def _remove_camera(self, camera: str | None) -> None:
        self._unread.pop(camera, None)
        self._expires_s.pop(camera, None)
        self._last_received.pop(camera, None)

    def _build_expired_message(self, camera: str | None) -> LabelMessage:
        """Return a `no_signal` message with the optional keys of the camera's last message.

        Before the first message, all optional keys are present, so that callers can read any.
        """
        no_signal_results = _DefaultNoSignalResults()
        labels: dict[str, ModelResult] | None = no_signal_results
        if last := self._last_received.get(camera):
            labels = last.labels and {name: no_signal_results[name] for name in last.labels}
        return LabelMessage(
            labels=labels,
            allowed=None if last and last.allowed is None else False,
            camera=camera,
            reason="expired",
            monotonic_ns=time.monotonic_ns(),
            valid_ms=round(TIMEOUT_S * 1000),
        )


class _DefaultNoSignalResults(dict):
    """Gives `no_signal` for any model name, while the runtime's model names are still unknown."""

    def __missing__(self, name: str) -> ModelResult:
        return ModelResult.no_signal("expired")


def _receive_loop(
    factory: SocketFactory, connection: ReconnectingSocket, buffer: _LatestMessageBuffer
) -> None:
    """Move messages from `connection` to `buffer` until that is closed, then close `factory`."""
    estimator, connection_count, has_warned = DelayEstimator(_BACKLOG_NS), 0, False
    socket = connection.socket
    poll_s = time.time()  # the wall clock, because the monotonic clock stops during suspend
    with closing(factory):
        while not buffer.closed.is_set():
            batch: list[LabelMessage] = []
            while len(batch) < _MAX_BATCH_SIZE and socket.poll(0 if batch else _POLL_TIMEOUT_MS):
                try:
                    batch.append(LabelMessage.from_json(socket.recv_multipart()[-1]))
                except ScenewiseError as error:
                    if not has_warned:
                        log.warning("%s: %s", connection.endpoint, error)
                    has_warned = True
                    break
            connection.maintain()
            if connection.connection_count != connection_count:
                estimator = DelayEstimator(_BACKLOG_NS)  # the publisher may have a new clock
                connection_count = connection.connection_count
            now_ns, previous_poll_s, poll_s = time.monotonic_ns(), poll_s, time.time()
            if abs(poll_s - previous_poll_s) > _STALL_THRESHOLD_S:
                connection.reconnect()  # drops the backlog; the runtime resends current messages
            elif batch:
                expiries_s = [_compute_expiry_s(message, estimator, now_ns) for message in batch]
                buffer.put(zip(batch, expiries_s, strict=True))


def _compute_expiry_s(message: LabelMessage, estimator: DelayEstimator, now_ns: int) -> float:
    """Return the expiry on the local monotonic clock, brought forward by the transit delay."""
    sent_ns = message.monotonic_ns or 0
    delay_ns = estimator.estimate_delay_ns(sent_ns, now_ns)
    return (now_ns - delay_ns + message.expires_ns - sent_ns) / 1e9
