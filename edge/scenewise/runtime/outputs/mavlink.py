"""Sends one camera's labels to an autopilot or a ground station over MAVLink."""

import logging
import re
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from importlib import import_module
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

from pymavlink import mavutil
from pymavlink.dialects.v20 import common

from scenewise.errors import ScenewiseError, build_missing_dependency_error
from scenewise.runtime.config import MAVLINK_CAMERA_REMEDY, Config
from scenewise.runtime.outputs import mavlink_values
from scenewise.runtime.outputs.mavlink_values import ValueGroup, ValueScheduler, build_value_groups
from scenewise.transport.frame_message import FrameMessage
from scenewise.transport.label_message import LabelMessage

if TYPE_CHECKING:
    from scenewise.inference.model import Model

log = logging.getLogger(__name__)

# Only outgoing links are accepted. pymavlink would also listen, read log files and run programs.
_HOST = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?"
_LINK = re.compile(rf"(udpout|tcp):{_HOST}:(?P<port>[0-9]{{1,5}})|/dev/[^,]+(,[0-9]+)?")
_HEARTBEAT_INTERVAL_S = 1.0  # also the minimum for texts and retries: telemetry radios are slow
_RECOVERY_TIME_S = 5.0  # before a link counts as up: UDP takes up to 3 s to detect a missing host
_SHUTDOWN_INTERVAL_S = 0.02  # between the final values
_MAX_TEXT_BYTES = 50
_AMBIGUOUS_CAMERA_TEXT = "several cameras, set mavlink_camera"
_IP_RECVERR = 11  # Linux only; `socket` defines it from Python 3.14


def check_link(link: str) -> None:
    """Raise ScenewiseError if `link` is malformed, or is a serial port without pyserial."""
    if not (match := _LINK.fullmatch(link)) or not 0 < int(match["port"] or 1) < 2**16:
        raise ScenewiseError(
            f"{link!r} is not a MAVLink link. Write udpout:HOST:PORT, tcp:HOST:PORT, "
            "or a serial port as in /dev/ttyAMA0,921600."
        )
    if link.startswith("/"):
        try:
            import_module("serial")  # so that its absence is reported now, not from the thread
        except ModuleNotFoundError as error:
            raise build_missing_dependency_error("A serial port", error, "mavlink") from error


class MavlinkOutput:
    """Sends the newest label at a fixed rate, and `no_signal` if that has expired.

    PX4 buffers only one named value, so the values are spread evenly over each period.

    Without `mavlink_camera`, a second camera name latches `no_signal` until a restart. Otherwise
    the failure of one camera would pass the other's labels to the autopilot.
    """

    def __init__(self, config: Config, models: "Mapping[str, Model]") -> None:
        self._config = config
        self._link = config.mavlink or ""
        check_link(self._link)
        self._camera = config.mavlink_camera or next(iter(config.cameras), None)
        self._is_camera_ambiguous = False
        self.set_models(models)
        self._latest_message = LabelMessage()
        self._is_down = False
        self._started_s = time.monotonic()
        self._stop_event = Event()
        self._thread = Thread(target=self._run_with_retries, name="mavlink", daemon=True)
        self._thread.start()

    def set_models(self, models: "Mapping[str, Model]") -> None:
        """Assign and log the class codes of `models`."""
        self._codes = mavlink_values.assign_class_codes(self._config, models)
        log.info("MAVLink class codes: %s", mavlink_values.format_codes(self._codes))
        for problem in mavlink_values.find_code_problems(self._config, models):
            log.warning("%s", problem)

    def publish(self, message: LabelMessage, frame: FrameMessage | None) -> None:
        """Store `message` for the sending thread, if it is from the reported camera."""
        if message.camera is None or self._is_camera_ambiguous:
            return
        if self._camera is None:
            self._camera = message.camera
        if message.camera == self._camera:
            self._latest_message = message
        elif not self._config.mavlink_camera:
            self._latest_message, self._is_camera_ambiguous = LabelMessage(), True
            log.error(
                "MAVLink sends no_signal until a restart, because it reports one camera and both "
                f"{self._camera!r} and {message.camera!r} have been seen. {MAVLINK_CAMERA_REMEDY}"
            )

    def close(self) -> None:
        """Stop the sending thread, and wait briefly for its final values."""
        self._stop_event.set()
        self._thread.join(0.15 + _SHUTDOWN_INTERVAL_S * 3 * len(self._codes))

    def _build_current_groups(self, is_stopping: bool = False) -> list[ValueGroup]:
        """Return the values of the latest message, or of `no_signal` if expired or stopping."""
        message = self._latest_message
        if is_stopping or message.expires_ns <= time.monotonic_ns():
            message = LabelMessage()
        model_names = self._config.get_camera_config(self._camera).models or ()
        return build_value_groups(message, model_names, self._codes, bool(self._config.require))

    def _build_status_text(self, groups: list[ValueGroup]) -> tuple[int, bytes]:
        """Return the severity and the text of a STATUSTEXT."""
        scene = ", ".join(group.text for group in groups)
        has_failed = any(group.has_failed for group in groups)
        if self._is_camera_ambiguous:
            scene, has_failed = _AMBIGUOUS_CAMERA_TEXT, True
        text = f"Scene: {scene}".encode(errors="replace")
        severity = common.MAV_SEVERITY_WARNING if has_failed else common.MAV_SEVERITY_INFO
        return severity, text[:_MAX_TEXT_BYTES].decode(errors="ignore").encode()

    def _run_with_retries(self) -> None:
        """Connect and send until closed. After an error, reconnect, and log each outage once."""
        while not self._stop_event.is_set():
            try:
                with closing(_connect(self._link)) as connection:
                    self._send_until_closed(connection)
            except OSError as error:
                if not self._is_down:
                    log.warning(
                        f"MAVLink on {self._link} is down, and will be reopened: {error}. "
                        "Check the address, and that the other end is up."
                    )
                self._is_down = True
                self._stop_event.wait(_HEARTBEAT_INTERVAL_S)

    def _send_until_closed(self, connection: Any) -> None:
        """Send heartbeats, values and status texts. When closed, send `no_signal` last."""
        config = self._config
        mav = common.MAVLink(connection, config.mavlink_system, config.mavlink_component)
        opened_s = next_heartbeat_s = next_text_s = time.monotonic()
        sent_text, scheduler = None, ValueScheduler()
        while True:
            now_s = time.monotonic()
            _discard_input(connection)
            groups = self._build_current_groups()
            interval_s = 1 / config.mavlink_rate / sum(len(group.values) for group in groups)
            if now_s >= next_heartbeat_s:
                next_heartbeat_s = now_s + _HEARTBEAT_INTERVAL_S - interval_s / 2
                types = common.MAV_TYPE_ONBOARD_CONTROLLER, common.MAV_AUTOPILOT_INVALID
                mav.heartbeat_send(*types, 0, 0, common.MAV_STATE_ACTIVE)
            boot_ms = int((now_s - self._started_s) * 1000) % 2**32
            mav.named_value_float_send(*scheduler.pop_value(groups, boot_ms))
            if (text := self._build_status_text(groups)) != sent_text and now_s >= next_text_s:
                sent_text, next_text_s = text, now_s + _HEARTBEAT_INTERVAL_S
                mav.statustext_send(*text)
            if self._is_down and now_s - opened_s > _RECOVERY_TIME_S:
                self._is_down = False
                log.info("MAVLink on %s is up.", self._link)
            if self._stop_event.wait(now_s + interval_s - time.monotonic()):
                break
        # Receivers keep the last value indefinitely. Each group's first value withdraws its label.
        groups = self._build_current_groups(is_stopping=True)
        first_values = [group.values[0] for group in groups]
        for value in first_values + [value for group in groups for value in group.values[1:]]:
            time.sleep(_SHUTDOWN_INTERVAL_S)
            mav.named_value_float_send(boot_ms, *value)


class _UdpConnection(socket.socket):
    """A connected UDP socket. Unlike pymavlink's, it raises for a missing host or closed port."""

    def __init__(self, host: str, port: int) -> None:
        address = socket.gethostbyname(host), port
        super().__init__(socket.AF_INET, socket.SOCK_DGRAM)
        self.setblocking(False)
        if sys.platform == "linux":  # which otherwise reports only a closed port
            self.setsockopt(socket.IPPROTO_IP, _IP_RECVERR, 1)
        try:
            self.connect(address)
        except OSError:
            self.close()
            raise

    def write(self, data: bytes) -> None:
        self.send(data)


def _connect(link: str) -> Any:
    """Return an open `_UdpConnection` or pymavlink connection."""
    if link.startswith("/"):
        return mavutil.mavserial(link)
    protocol, host, port = link.split(":")
    if protocol == "udpout":
        return _UdpConnection(host, int(port))
    return mavutil.mavlink_connection(link, retries=0)


def _discard_input(connection: Any) -> None:
    """Read pending input, so that the peer does not block. Raise if it has disconnected."""
    if isinstance(connection, _UdpConnection):
        return  # the kernel drops unread datagrams, and `write` raises instead
    for _ in range(1000):
        if not connection.select(0):
            return
        if not connection.recv(2**16):
            raise ConnectionError("the other end has closed")
