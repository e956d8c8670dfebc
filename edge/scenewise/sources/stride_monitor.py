"""Drops a raw source's frames during a stride mismatch, because a model could mislabel them."""

import logging
import time
from contextlib import closing
from threading import Event, Thread

from scenewise.errors import ScenewiseError
from scenewise.imaging.frame import Frame
from scenewise.sources import live
from scenewise.sources.command import RawCommandDevice
from scenewise.sources.stride_estimation import check_stride

log = logging.getLogger(__name__)

# The interval during a mismatch. Otherwise it doubles each time, since a layout does not change.
CHECK_INTERVAL_S = 1.0
# Passes that clear a mismatch. One is not enough: a dark frame passes, and so may others by chance.
REQUIRED_PASS_COUNT = 10
_FIRST_CHECK_TIMEOUT_S = 0.3  # after a longer wait, the queued frames would be stale


class StrideMonitor:
    """A `live.Device` that wraps RawCommandDevice and checks the stride of sampled frames.

    A check can take a second on an embedded board, so it runs on a background thread.
    """

    def __init__(self, spec: str) -> None:
        self._spec, self._device = spec, RawCommandDevice(spec)
        self._remaining_pass_count = 0  # nonzero during a mismatch

    def read_frames(self, stop_event: Event) -> live.CapturedFrames:
        """Yield the command's frames, except during a mismatch."""
        thread, next_check_s, interval_s = None, 0.0, CHECK_INTERVAL_S
        with closing(self._device.read_frames(stop_event)) as frames:
            for captured in frames:
                now_s = time.monotonic()
                if now_s >= next_check_s and not (thread and thread.is_alive()):
                    thread = Thread(target=self._check_frame, args=[captured.frame], daemon=True)
                    thread.start()
                    thread.join(0 if next_check_s else _FIRST_CHECK_TIMEOUT_S)
                    interval_s = CHECK_INTERVAL_S if self._remaining_pass_count else 2 * interval_s
                    next_check_s = now_s + interval_s
                if not self._remaining_pass_count:
                    yield captured

    def _check_frame(self, frame: Frame) -> None:
        try:
            check_stride("A camera", self._spec, [frame])
            self._remaining_pass_count = max(self._remaining_pass_count - 1, 0)
        except ScenewiseError as error:
            is_new_mismatch = not self._remaining_pass_count
            self._remaining_pass_count = REQUIRED_PASS_COUNT
            if is_new_mismatch:
                log.error("%s Until then, its frames get no label.", error)
