"""Creates every ZeroMQ socket. Binding beyond loopback requires CURVE keys or `--insecure`."""

import errno
import ipaddress
import logging
import os
import re
import socket
from pathlib import Path
from typing import TYPE_CHECKING

import zmq

from scenewise.common.sanitization import redact_credentials
from scenewise.errors import ScenewiseError
from scenewise.transport.reconnecting_socket import ReconnectingSocket

if TYPE_CHECKING:
    from zmq.auth.thread import ThreadAuthenticator

_Options = dict[str, int | bytes]  # ZeroMQ socket options, by name

# TCP keepalive detects a peer that has lost power. The kernel of a stalled peer still responds.
# ZeroMQ's heartbeats must not be enabled here: see `ReconnectingSocket`.
_KEEPALIVE_OPTIONS = {
    "tcp_keepalive": 1,
    "tcp_keepalive_idle": 5,
    "tcp_keepalive_intvl": 2,
    "tcp_keepalive_cnt": 3,
}
# Appended to bind errors, whose usual cause is binding on the side that should connect.
_LISTEN_HINT = (
    "The runtime binds --listen, and a REQ sender connects to it. "
    "A PUB sender binds, so name that with --frames."
)
_PUBLISH_HINT = (
    "A camera binds --frames, and the runtime connects to it. "
    "The runtime binds --labels, and subscribers connect to it."
)


class EndpointInUseError(ScenewiseError):
    def __init__(self, endpoint: str, hint: str) -> None:
        super().__init__(
            f"{endpoint} is already in use, perhaps by another scenewise. "
            f"Stop that process, or choose another endpoint. {hint}"
        )


class SocketFactory:
    """Owns a ZeroMQ context and its sockets. `keys` is a directory from `scenewise keys`."""

    def __init__(self, keys: str | os.PathLike[str] | None = None, insecure: bool = False) -> None:
        self._keys = None
        if keys is not None:
            from scenewise.transport.keys import CurveKeys  # slow to import, and seldom needed

            self._keys = CurveKeys.read(Path(keys))
        self._insecure = insecure
        self._context = zmq.Context()
        self._context.linger = 0
        self._subscribers: list[ReconnectingSocket] = []
        self._authenticator: ThreadAuthenticator | None = None

    def bind(
        self, socket_type: int, endpoint: str, plain: bool = False, **options: int
    ) -> zmq.Socket:
        """Return a socket with ZeroMQ `options`, bound to `endpoint`. `plain` disables CURVE."""
        endpoint = _validate_endpoint(endpoint)
        curve_options = {} if plain else self._enable_curve_server()
        hint = _LISTEN_HINT if socket_type == zmq.ROUTER else _PUBLISH_HINT
        if endpoint.startswith("ipc://"):
            _check_ipc_path_is_free(Path(endpoint.removeprefix("ipc://")), hint)
        elif not (curve_options or self._insecure or is_loopback(endpoint.removeprefix("tcp://"))):
            raise ScenewiseError(
                f"{endpoint} would be open to other machines. Use 127.0.0.1, or pass --keys with "
                f"keys from `scenewise keys`, or pass --insecure to allow any client. {hint}"
            )
        server = self._create_socket(socket_type, endpoint, curve_options | options)
        try:
            server.bind(endpoint)
        except zmq.ZMQError as error:
            server.close()
            if error.errno == zmq.EADDRINUSE:
                raise EndpointInUseError(endpoint, hint) from None
            raise ScenewiseError(
                f"Cannot bind {endpoint}: {zmq.strerror(error.errno or 0)}. "
                f"Use an address of this machine, or a path in a writable directory. {hint}"
            ) from None
        return server

    def subscribe(
        self, endpoint: str, topic: bytes, plain: bool = False, **options: int
    ) -> ReconnectingSocket:
        """Return a SUB socket for `topic`, as for `bind`. The publisher need not be running yet."""
        endpoint = _validate_endpoint(endpoint)
        all_options = ({} if plain else self._get_curve_client_options()) | options
        data_socket = self._create_socket(zmq.SUB, endpoint, all_options)
        heartbeat_socket = self._create_socket(zmq.SUB, endpoint, all_options)
        data_socket.subscribe(topic)
        self._subscribers.append(ReconnectingSocket(data_socket, heartbeat_socket, endpoint))
        return self._subscribers[-1]

    def close(self) -> None:
        """Close every socket that this factory has created."""
        for subscriber in self._subscribers:
            subscriber.close()
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy()

    def _create_socket(self, socket_type: int, endpoint: str, options: _Options) -> zmq.Socket:
        new_socket = self._context.socket(socket_type)
        new_socket.ipv6 = "[" in endpoint
        for name, value in (_KEEPALIVE_OPTIONS | options).items():
            setattr(new_socket, name, value)
        return new_socket

    def _enable_curve_server(self) -> _Options:
        """Start the authenticator if necessary, and return the CURVE options of a server."""
        if self._keys is None:
            return {}
        if not self._keys.clients:
            raise ScenewiseError(
                "These keys authorize no clients, so they cannot bind. Use the vehicle's directory."
            )
        if self._authenticator is None:  # without one, CURVE encrypts but accepts any client
            from zmq.auth.thread import ThreadAuthenticator

            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.configure_curve_callback("*", self._keys)
            self._authenticator.log.setLevel(logging.ERROR)  # a refused client retries endlessly
            self._authenticator.start()
        return {"curve_server": True, "curve_secretkey": self._keys.secret}

    def _get_curve_client_options(self) -> _Options:
        if self._keys is None:
            return {}
        return {
            "curve_publickey": self._keys.public,
            "curve_secretkey": self._keys.secret,
            "curve_serverkey": self._keys.server,
        }


def is_loopback(address: str) -> bool:
    """Return whether `address`, as HOST:PORT, is reachable only from this machine."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _validate_endpoint(endpoint: str) -> str:
    """Return `endpoint` with `localhost` resolved, because ZeroMQ cannot bind to a host name."""
    match = re.fullmatch(r"ipc://.+|tcp://[^\s/;@]+:([0-9]{1,5})", endpoint)
    if not match or not 0 < int(match[1] or 1) < 2**16:
        raise ScenewiseError(
            f"{redact_credentials(endpoint)!r} is not an endpoint. "
            "Write tcp://HOST:PORT or ipc://PATH."
        )
    return endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:")


def _check_ipc_path_is_free(path: Path, hint: str) -> None:
    """Raise unless `path` is absent or a stale socket. Binding deletes whatever is there."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(1)
            if client.connect_ex(str(path)) != errno.ECONNREFUSED:
                raise EndpointInUseError(f"ipc://{path}", hint)
    elif path.exists():
        raise ScenewiseError(f"{path} exists and is not a socket. Choose another path.")
