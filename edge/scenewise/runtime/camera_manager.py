"""The set of cameras: admits new ones, steps each when it is due, and stamps their messages."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from scenewise.runtime.camera import Camera, FrameProcessor, Publication, SignalState, Timeouts
from scenewise.runtime.config import Config
from scenewise.runtime.job_dispatcher import JobDispatcher
from scenewise.runtime.operating_conditions import is_allowed
from scenewise.runtime.rate_limited_logger import RateLimitedLogger
from scenewise.runtime.worker import BackgroundWorker
from scenewise.transport import MAX_CAMERAS
from scenewise.transport.frame_message import FrameMessage
from scenewise.transport.label_message import LabelMessage

if TYPE_CHECKING:
    from scenewise.inference.model import Model


class CameraManager:
    """Turns the frames of all cameras into label messages. It has no sockets.

    `worker` runs the backbone jobs, and `clock` returns monotonic nanoseconds. Tests replace both.
    """

    def __init__(
        self,
        models: "Mapping[str, Model]",
        config: Config,
        worker: BackgroundWorker,
        clock: Callable[[], int] = time.monotonic_ns,
    ) -> None:
        self.models = models
        self._config, self._clock, self._timeouts = config, clock, Timeouts.from_config(config)
        self._valid_ms = round(config.timeout * 1000)
        self._logger = RateLimitedLogger()
        self._processor = FrameProcessor(self.reject_frame, clock, self._timeouts.repeat_ns)
        self._dispatcher = JobDispatcher(worker, config.timeout, self._logger)
        self.cameras = {name: self._create_camera(name) for name in config.cameras}
        self.latest_messages: dict[str | None, LabelMessage] = {}  # by each message's `camera`
        self.bad_frame_count = 0
        # Until the first frame is classified, a `waiting` message with no camera is published.
        self._has_classified_frame = False
        self._waiting_due_ns = 0

    def step(self, frames: Mapping[str, Sequence[FrameMessage]]) -> Iterator[Publication]:
        """Yield the messages that are due, given each camera's new frames by name.

        Publish each message before taking the next, since it is stamped when it is yielded.
        """
        if publication := self._dispatcher.collect_job(self.cameras.values(), self._clock()):
            yield self._stamp_message(publication)
        for name, camera_frames in frames.items():
            if publication := self._deliver_frames(name, camera_frames):
                yield self._stamp_message(publication)
        now_ns = self._clock()
        for camera in self.cameras.values():
            if camera.due_ns <= now_ns and (publication := camera.step((), now_ns)):
                yield self._stamp_message(publication)
        if not self._has_classified_frame and self._waiting_due_ns <= now_ns:
            self._waiting_due_ns = now_ns + self._timeouts.repeat_ns
            yield self._build_no_signal(None, SignalState.WAITING.value)
        self._dispatcher.start_next_job(self.cameras.values(), self._clock())

    @property
    def is_stuck(self) -> bool:
        """Whether a forward pass hangs, for example in a driver, so that a restart is needed."""
        return self._dispatcher.is_stuck(self._clock())

    def get_idle_time_ns(self) -> int:
        """Return how long the service loop may wait for frames before the next `step`."""
        now_ns = self._clock()
        due_ns = now_ns + self._timeouts.repeat_ns
        if not self._has_classified_frame:
            due_ns = self._waiting_due_ns
        return max(0, min([due_ns, *(camera.due_ns for camera in self.cameras.values())]) - now_ns)

    def drop_frames(self, frames: Mapping[str, Sequence[FrameMessage]]) -> None:
        """Count each known camera's `frames` as dropped, without processing them."""
        for name in frames.keys() & self.cameras.keys():
            self.cameras[name].drop_frames(frames[name])

    def reject_frame(self, cause: object) -> None:
        """Count a bad frame, and log `cause` unless a bad frame was logged recently."""
        self.bad_frame_count += 1
        text = f"Skipped a bad frame ({self.bad_frame_count} so far). {cause}"
        self._logger.warn("bad", text, self._clock())

    def repeat_latest_messages(self) -> list[LabelMessage]:
        """Return each camera's last message that is still valid, for a new subscriber."""
        now_ns, messages = self._clock(), self.latest_messages.values()
        return [message.restamp(now_ns) for message in messages if message.expires_ns > now_ns]

    def build_shutdown_messages(self) -> list[Publication]:
        """Return a `no_signal` message with the reason `stopped` for each camera."""
        names = [*self.cameras] if self._has_classified_frame else [None, *self.cameras]
        return [self._build_no_signal(name, "stopped") for name in names]

    def set_models(self, models: "Mapping[str, Model]") -> None:
        """Switch every camera to `models`."""
        self.models = models
        for camera in self.cameras.values():
            camera.set_models(models)

    def _deliver_frames(self, name: str, frames: Sequence[FrameMessage]) -> Publication | None:
        """Step the camera `name` with `frames`, admitting the camera if it is new."""
        if camera := self.cameras.get(name):
            publication = camera.step(frames, self._clock())
        else:
            publication = self._admit_camera(name, frames)
        if publication and publication.frame:
            self._has_classified_frame = True
            self.latest_messages.pop(None, None)
            if self._clock() - publication.frame.arrived_ns >= self._timeouts.timeout_ns:
                return None  # the process stalled during inference, so the camera has timed out
        return publication

    def _admit_camera(self, name: str, frames: Sequence[FrameMessage]) -> Publication | None:
        """Add a camera if it sent a usable frame. At `MAX_CAMERAS`, it replaces an idle one."""
        evicted = None
        if len(self.cameras) >= MAX_CAMERAS and not (evicted := self._find_evictable_camera()):
            self.reject_frame(
                f"Camera {name!r}: there are {MAX_CAMERAS} cameras already, which is the limit. "
                'Keep each camera\'s "msg" the same from frame to frame.'
            )
            return None
        camera = self._create_camera(name)
        publication = camera.step(frames, self._clock())
        if camera.state is not SignalState.LIVE:
            return None
        if evicted:
            del self.cameras[evicted.name]
            self.latest_messages.pop(evicted.name, None)
        self.cameras[name] = camera
        return publication

    def _find_evictable_camera(self) -> Camera | None:
        """Return the camera that has been without signal longest, unless the settings name it."""
        candidates = (
            camera
            for camera in self.cameras.values()
            if camera.state is not SignalState.LIVE and camera.name not in self._config.cameras
        )
        return min(candidates, key=lambda camera: camera.last_frame_ns, default=None)

    def _create_camera(self, name: str) -> Camera:
        return Camera(name, self.models, self._config, self._processor, self._logger)

    def _build_no_signal(self, camera_name: str | None, reason: str) -> Publication:
        model_names = self._config.get_camera_config(camera_name).models or ()
        ids = {name: self.models[name].id for name in model_names}
        return self._stamp_message(Publication(LabelMessage.no_signal(camera_name, reason, ids)))

    def _stamp_message(self, publication: Publication) -> Publication:
        """Set the message's timestamp, validity, latency and `allowed`, and store it as latest."""
        message, frame = publication
        message.monotonic_ns, message.valid_ms = (now_ns := self._clock()), self._valid_ms
        if frame:
            message.latency_ms = (now_ns - frame.arrived_ns) // 1000 / 1000
            # A label is valid no longer than the keyframe that it relies on.
            keyframe_age_ms = self.cameras[frame.camera].get_keyframe_age_ms(now_ns)
            message.valid_ms = max(self._valid_ms - keyframe_age_ms, 0)
        if required := self._config.require:
            message.allowed = is_allowed(required, message)
        self.latest_messages[message.camera] = message
        return publication
