"""Readiness and watchdog notifications, as in sd_notify(3). They do nothing outside systemd."""

import os
import socket
import time
from contextlib import suppress


class SystemdNotifier:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._watchdog_interval_s = int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6 / 4
        self._next_watchdog_s = 0.0

    def notify_watchdog(self) -> None:
        """Send a keep-alive if one is due. Call it from the main loop, so that a hang stops it."""
        if self._watchdog_interval_s and (now_s := time.monotonic()) >= self._next_watchdog_s:
            self._next_watchdog_s = now_s + self._watchdog_interval_s
            self.notify(b"WATCHDOG=1")

    def close(self) -> None:
        self._socket.close()

    def notify(self, notification: bytes) -> None:
        """Send a state change such as b"READY=1", without blocking."""
        if self._address:
            with suppress(OSError):  # a busy or absent service manager must not delay a label
                self._socket.sendto(notification, self._address)
