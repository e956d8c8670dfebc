"""Creates a frame source from its specification, as given to `camera` or `run --source`."""

import re
from pathlib import Path

from scenewise.sources.command import RawCommandDevice
from scenewise.sources.device import V4L2Device
from scenewise.sources.files import FileSource
from scenewise.sources.live import LiveSource
from scenewise.sources.stride_monitor import StrideMonitor
from scenewise.transport import TIMEOUT_S

Source = FileSource | LiveSource

_DEVICE_OR_URL = re.compile(r"[0-9]+$|/dev/(?!shm/)|[A-Za-z][\w+.-]*://")


def is_file_source(spec: str) -> bool:
    """Return whether `spec` is a file or directory, rather than a device, URL or command."""
    return not (spec.startswith("raw:") or _DEVICE_OR_URL.match(spec))


def open_source(
    spec: str,
    loop: bool = False,
    rate: float | None = None,
    max_delay_s: float = TIMEOUT_S,
    topic: str | None = None,
    skip_stride_check: bool = False,
) -> Source:
    """Validate `spec` and return its source. No camera is opened until frames are read.

    `loop`, `rate` (Hz) and the ROS `topic` apply to files. A live source is reopened if its frames
    stay `max_delay_s` late. `skip_stride_check` applies to `raw:` commands.
    """
    if is_file_source(spec):
        return FileSource(Path(spec), loop, rate, topic)
    if spec.startswith("raw:"):
        device = RawCommandDevice(spec) if skip_stride_check else StrideMonitor(spec)
        return LiveSource(device, max_delay_s)
    if "://" not in spec:
        return LiveSource(V4L2Device(spec), max_delay_s)
    from scenewise.sources.url import NetworkStream  # FFmpeg is loaded only for a stream

    return LiveSource(NetworkStream(spec), max_delay_s)
