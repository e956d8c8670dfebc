"""Reads V4L2 devices with OpenCV."""

from threading import Event

import cv2
import numpy as np

from scenewise.errors import ScenewiseError
from scenewise.imaging.frame import Frame
from scenewise.sources.live import CapturedFrame, CapturedFrames


class V4L2Device:
    """A `live.Device` for a path such as /dev/video0, or for a device number."""

    def __init__(self, address: str) -> None:
        self._path = f"/dev/video{address}" if address.isdigit() else address

    def read_frames(self, stop_event: Event) -> CapturedFrames:
        """Open the device and yield its BGR frames."""
        capture = cv2.VideoCapture(self._path, cv2.CAP_V4L2)
        capture.set(cv2.CAP_PROP_BUFFERSIZE, 2)  # more buffers would only hold older frames
        remedy = f"Check that {self._path} is plugged in, free, and readable by this user."
        try:
            if not capture.isOpened():
                raise ScenewiseError(f"The device cannot be opened. {remedy}")
            while not stop_event.is_set():
                succeeded, pixels = capture.read()
                if not succeeded:
                    raise ScenewiseError(f"The device stopped sending frames. {remedy}")
                yield CapturedFrame(Frame(np.asarray(pixels)))
        finally:
            capture.release()
