"""Shares one background worker among the backbone jobs that the cameras' schedulers request."""

from collections.abc import Collection
from concurrent.futures import Future
from typing import NamedTuple

from scenewise.pipeline.keyframe_scheduler import BackboneJob
from scenewise.runtime.camera import Camera, Publication, SignalState
from scenewise.runtime.rate_limited_logger import RateLimitedLogger
from scenewise.runtime.worker import BackgroundWorker

MIN_STUCK_S = 30.0  # a job counts as stuck after this time, or after ten timeouts if longer


class _RunningJob(NamedTuple):
    camera: Camera
    job: BackboneJob
    future: "Future[None]"


class JobDispatcher:
    """Runs one job at a time. `timeout_s` is the time for which a keyframe stays valid."""

    def __init__(
        self, worker: BackgroundWorker, timeout_s: float, logger: RateLimitedLogger
    ) -> None:
        self._worker, self._timeout_s, self._logger = worker, timeout_s, logger
        self._running: _RunningJob | None = None

    def start_next_job(self, cameras: Collection[Camera], now_ns: int) -> None:
        """If the worker is idle, give it the newest frame of the camera that has waited longest."""
        if self._running or not cameras:
            return
        camera = min(cameras, key=lambda camera: camera.pipeline.scheduler.requested_since_s)
        if job := camera.pipeline.scheduler.start_job(now_ns / 1e9):
            self._running = _RunningJob(camera, job, self._worker.submit(job.run))

    def collect_job(self, cameras: Collection[Camera], now_ns: int) -> Publication | None:
        """If the running job has ended, pass it to its camera and return any revised message."""
        if not self._running:
            return None
        camera, job, future = self._running
        self._warn_if_too_slow(now_ns / 1e9 - job.started_s, cameras, now_ns)
        if not future.done():
            return None
        self._running = None
        if error := future.exception():
            text = f"The networks failed on a frame of camera {camera.name!r}: {error}"
            self._logger.warn("network", text, now_ns)
        return camera.finish_job(job, now_ns)

    def is_stuck(self, now_ns: int) -> bool:
        """Return whether a job has run so long that only a restart will end it."""
        elapsed_s = now_ns / 1e9 - self._running.job.started_s if self._running else 0
        return elapsed_s > max(MIN_STUCK_S, 10 * self._timeout_s)

    def _warn_if_too_slow(self, elapsed_s: float, cameras: Collection[Camera], now_ns: int) -> None:
        """Log a warning if jobs of `elapsed_s` are too slow to renew every keyframe in time.

        A keyframe must stay valid through its own job, and then through one job for each camera.
        """
        live = (camera for camera in cameras if camera.state is SignalState.LIVE)
        camera_count = sum(bool(camera.pipeline.scheduler.models) for camera in live)
        if elapsed_s * (camera_count + 1) > self._timeout_s:
            text = (
                f"A forward pass of the networks takes {elapsed_s:.2f} s or more, which is too "
                f"long for {camera_count} camera(s) and a timeout of {self._timeout_s:g} s, so "
                "labels are often `pending`. Raise --timeout, or use a faster --provider or "
                "method."
            )
            self._logger.warn("slow", text, now_ns)
