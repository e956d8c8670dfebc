"""Checks of the runtime's outputs. They send nothing to an autopilot, and disturb no runtime."""

import os
import socket
from collections.abc import Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import TYPE_CHECKING

from scenewise.doctor import CheckWarning
from scenewise.errors import ScenewiseError
from scenewise.runtime.config import Config
from scenewise.runtime.outputs import import_output, mavlink_values

if TYPE_CHECKING:
    from scenewise.inference.model import Model

_RESPONSE_TIMEOUT_S = 3.0


def check_mavlink(config: Config, models: "Mapping[str, Model]", allow_io: bool) -> str:
    """Check the MAVLink link's syntax, its reachability if `allow_io`, and the class codes."""
    mavlink, link = import_output("mavlink"), config.mavlink or ""
    mavlink.check_link(link)
    link_status = _check_link_reachable(link) if allow_io else f"{link} is valid"
    if not models:
        return link_status
    if problems := mavlink_values.find_code_problems(config, models):
        raise CheckWarning(" ".join(problems))
    codes = mavlink_values.assign_class_codes(config, models)
    return f"{link_status}; class codes: {mavlink_values.format_codes(codes)}"


def _check_link_reachable(link: str) -> str:
    """Check access to a serial device, resolve a UDP host, or connect to a TCP port."""
    if link.startswith("/"):  # opening the device would change a running service's baud rate
        if not os.access(device := link.partition(",")[0], os.R_OK | os.W_OK):
            raise ScenewiseError(
                f"{device} is missing or not accessible. Check its name and the group dialout."
            )
        return f"{link} can be opened"
    protocol, host, port = link.split(":")
    try:
        if protocol == "udpout":
            return f"{link} resolves to {socket.gethostbyname(host)}; UDP cannot detect a listener"
        with socket.create_connection((host, int(port)), _RESPONSE_TIMEOUT_S):
            return f"{link} accepts a connection"
    except OSError as error:
        raise ScenewiseError(
            f"Cannot reach {link}: {error}. Check the address, and that the peer is running."
        ) from None


def check_metrics(config: Config, allow_io: bool) -> str:
    """Check the metrics address's syntax and, if `allow_io`, that it is free or a runtime's."""
    metrics = import_output("metrics")
    host, port = metrics.parse_address(config.metrics, config.insecure)
    if not allow_io:
        return f"{config.metrics} is valid"
    try:
        family = socket.getaddrinfo(host, port)[0][0]
        with socket.create_server((host, port), family=family):
            return f"{config.metrics} is free"
    except OSError as error:
        if _is_scenewise_metrics_server(host, port):
            return f"a runtime serves them on {config.metrics}"
        raise metrics.build_bind_error(config.metrics, error) from None


def _is_scenewise_metrics_server(host: str, port: int) -> bool:
    with (
        suppress(OSError, HTTPException),
        closing(HTTPConnection(host, port, _RESPONSE_TIMEOUT_S)) as connection,
    ):
        connection.request("GET", "/metrics")
        return b"scenewise_model" in connection.getresponse().read(2**20)
    return False


def check_record_directory(directory: Path) -> str:
    """Check that `directory`, or else its nearest existing ancestor, is a writable directory."""
    existing = next(filter(Path.exists, (directory, *directory.absolute().parents)))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise ScenewiseError(f"{existing} is not a writable directory. Change --record.")
    return f"{directory} is writable"
