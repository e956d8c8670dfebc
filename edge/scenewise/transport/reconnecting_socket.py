"""A SUB socket that reconnects to its publisher after stalls, dead connections and power cuts."""

import logging
import time
from contextlib import suppress
from math import inf

import zmq
from zmq.utils.monitor import recv_monitor_message

from scenewise.errors import ScenewiseError

log = logging.getLogger(__name__)

_HANDSHAKE_TIMEOUT_S = 3.0
_RECONNECT_DELAY_S = 0.5  # how long ZeroMQ is given to retry by itself
_MAX_CONNECT_SKEW_S = 1.0  # between two connections that were started at the same time

_POLLIN = int(zmq.POLLIN)
_CONNECT_OPTIONS = {
    "connect_timeout": 2000,  # otherwise TCP's retry interval would grow to a minute
    "handshake_ivl": round(_HANDSHAKE_TIMEOUT_S * 1000),
    "reconnect_ivl_max": 100,  # removes the random backoff, so that both sockets retry together
}
_HEARTBEAT_OPTIONS = {"heartbeat_ivl": 500, "heartbeat_timeout": 2500, "heartbeat_ttl": 3000}
_MONITORED_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_CONNECT_RETRIED
)

_CHECK_PEER = "Check what is running there, and any relay."
_TIMEOUT_ERROR = f"accepts the connection but does not answer. {_CHECK_PEER}"
_CLOSED_ERROR = f"closes the connection immediately. {_CHECK_PEER}"
_REFUSED_ERROR = (
    "refused the handshake. Check what is running there, and that both ends have keys from one "
    "run of `scenewise keys`, or neither has any."
)


class ReconnectingSocket:
    """Receives messages on `socket`, and detects a dead peer on a second, heartbeat-only socket.

    A peer that loses power never closes its connection, and behind a relay only heartbeats
    detect that. But libzmq aborts the process if a socket with heartbeats has a full queue for a
    few seconds (its issues 3937 and 4767), so heartbeats use a socket that receives no messages.
    """

    def __init__(self, socket: zmq.Socket, heartbeat_socket: zmq.Socket, endpoint: str) -> None:
        self.socket = socket
        self.endpoint = endpoint
        self._heartbeat = _Connection(heartbeat_socket, endpoint, rcvhwm=0, **_HEARTBEAT_OPTIONS)
        self._data = _Connection(socket, endpoint)
        self._logged_errors: set[str] = set()

    @property
    def connection_count(self) -> int:
        """The number of connections so far. Each may be to another peer, with another clock."""
        return self._data.handshake_count

    def maintain(self) -> bool:
        """Reconnect if necessary, and log new handshake errors. Call several times a second.

        Return True if ZeroMQ dropped an established connection because of an invalid message.
        """
        data, heartbeat = self._data, self._heartbeat
        previous_count = heartbeat.handshake_count
        heartbeat.process_events()
        heartbeat.socket.get(zmq.EVENTS)  # a socket frees its old connections only when used
        was_dropped = data.process_events()
        if heartbeat.handshake_count > previous_count and data.get_uptime_s() > _MAX_CONNECT_SKEW_S:
            data.reconnect()  # the peer has returned, so this older connection is dead
        if data.handshake_error is None:
            self._logged_errors.clear()
        elif data.handshake_error not in self._logged_errors:
            self._logged_errors.add(data.handshake_error)
            log.warning("%s %s", self.endpoint, data.handshake_error)
        return was_dropped

    def reconnect(self) -> None:
        """Drop the connection, with all messages queued at either end, and connect again.

        Call it on the reading thread, between whole messages. `socket` stays the same object.
        """
        self._data.process_events()
        self._data.reconnect()

    def close(self) -> None:
        self._data.close()
        self._heartbeat.close()


class _Connection:
    """Tracks one socket's connection state, and reconnects where ZeroMQ would not.

    ZeroMQ never reconnects after an oversized message or a refused handshake.
    """

    def __init__(self, socket: zmq.Socket, endpoint: str, **options: int) -> None:
        self.socket = socket
        self.handshake_count = 0  # successful ones
        self.handshake_error: str | None = None  # why the last handshake failed
        self._endpoint = endpoint
        self._accepted_s = time.monotonic()
        self._established_s: float | None = None
        self._reconnect_due_s = inf  # finite from a disconnection until ZeroMQ retries
        self._has_keys = socket.mechanism == zmq.CURVE
        self._was_refused = False
        for name, value in (_CONNECT_OPTIONS | options).items():
            setattr(socket, name, value)
        try:
            self._monitor = socket.get_monitor_socket(_MONITORED_EVENTS)
            socket.connect(endpoint)
        except zmq.ZMQError:
            self.close()
            raise ScenewiseError(
                f"Cannot connect to {endpoint}. Name one host, as in tcp://127.0.0.1:5555."
            ) from None

    def get_uptime_s(self) -> float:
        return 0 if self._established_s is None else time.monotonic() - self._established_s

    def process_events(self) -> bool:
        """Handle pending monitor events, and reconnect if ZeroMQ has stopped retrying.

        Return True if ZeroMQ had permanently dropped an established connection.
        """
        while int(self._monitor.get(zmq.EVENTS)) & _POLLIN:  # much faster than `poll`
            self._handle_event(recv_monitor_message(self._monitor)["event"], time.monotonic())
        if self._reconnect_due_s > time.monotonic():
            return False
        was_established = self._established_s is not None
        self.reconnect()
        return was_established

    def reconnect(self) -> None:
        # A poll prefetches a message's first part, and libzmq aborts if the rest is then discarded.
        with suppress(zmq.Again):
            self.socket.recv_multipart(zmq.NOBLOCK, copy=False)
        with suppress(zmq.ZMQError):  # ZeroMQ may have removed the endpoint already
            self.socket.disconnect(self._endpoint)
        self.socket.connect(self._endpoint)
        self._established_s, self._reconnect_due_s = None, inf

    def close(self) -> None:
        self.socket.disable_monitor()  # an event for a closed monitor would block ZeroMQ
        self.socket.close()

    def _handle_event(self, event: int, now_s: float) -> None:
        if event == zmq.EVENT_CONNECTED:
            self._accepted_s = now_s
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.handshake_count += 1
            self._established_s, self._reconnect_due_s = now_s, inf
            self._was_refused, self.handshake_error = False, None
        elif event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
            self._was_refused = True
        elif event == zmq.EVENT_DISCONNECTED:
            self._reconnect_due_s = now_s + _RECONNECT_DELAY_S
            if self._established_s is None:
                self.handshake_error = self._diagnose_handshake(now_s - self._accepted_s)
        else:  # EVENT_CONNECT_RETRIED: ZeroMQ is retrying by itself
            self._established_s, self._reconnect_due_s = None, inf

    def _diagnose_handshake(self, duration_s: float) -> str:
        """Return the error message for a handshake that failed after `duration_s`."""
        if duration_s > _HANDSHAKE_TIMEOUT_S / 2:
            return _TIMEOUT_ERROR
        return _REFUSED_ERROR if self._was_refused or self._has_keys else _CLOSED_ERROR
