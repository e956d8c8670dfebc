"""One camera in the runtime: its signal state, and the step from its frames to a label message."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from math import ceil, inf
from typing import TYPE_CHECKING, NamedTuple

from scenewise.decision.results import Results
from scenewise.imaging.frame import Frame
from scenewise.pipeline.camera_pipeline import CameraPipeline, PreprocessedFrame
from scenewise.runtime.backlog_detector import FrameValidity
from scenewise.runtime.config import Config
from scenewise.runtime.rate_limited_logger import RateLimitedLogger
from scenewise.runtime.senders import SenderTracker
from scenewise.transport.frame_message import FrameMessage
from scenewise.transport.label_message import LabelMessage

if TYPE_CHECKING:
    from scenewise.inference.model import Model
    from scenewise.pipeline.keyframe_scheduler import BackboneJob


class SignalState(Enum):
    """In every state but LIVE the status is `no_signal`, and the value is its reason."""

    WAITING = "waiting"  # no usable frame yet
    LIVE = "live"  # a usable frame within the timeout
    TIMEOUT = "timeout"  # no usable frame within the timeout
    LATE = "late"  # frames arrive, but were delayed in transit
    CONFLICT = "conflict"  # frames arrive, but from two senders


# For each kind of invalid frame: the state that it causes, and the warning.
_SIGNAL_FAULTS = {
    FrameValidity.LATE: (
        SignalState.LATE,
        "sends frames that are older than `late_after` when they arrive. Send fewer or smaller "
        "frames, and keep the sender's queue short. For a simulator or a recording that runs "
        "slowly or pauses, pass --late-after 0.",
    ),
    FrameValidity.CONFLICT: (
        SignalState.CONFLICT,
        "has two senders, so no label would be true of both. Give each its own name, "
        "as with `scenewise camera --name`.",
    ),
}


class Publication(NamedTuple):
    message: LabelMessage
    frame: FrameMessage | None = None  # the frame that was classified, if any


@dataclass(frozen=True)
class Timeouts:
    timeout_ns: int  # 2% short, so that `no_signal` arrives before the last label expires
    repeat_ns: int  # the interval between `no_signal` messages
    late_ns: int  # the longest accepted delay of a frame in transit

    @classmethod
    def from_config(cls, config: Config) -> "Timeouts":
        timeout_ns = int(config.timeout * 0.98e9)
        late_s = config.timeout if config.late_after is None else config.late_after
        return cls(timeout_ns, timeout_ns // 4, int(late_s * 0.98e9))


class FrameProcessor:
    """Decodes and preprocesses frames, and reports each bad one to `on_reject`.

    `clock` returns monotonic nanoseconds.
    """

    def __init__(
        self, on_reject: Callable[[str], None], clock: Callable[[], int], budget_ns: int
    ) -> None:
        self.rejected_count = 0
        self._on_reject, self._clock, self._budget_ns = on_reject, clock, budget_ns

    def preprocess_newest(
        self, messages: Sequence[FrameMessage], pipeline: CameraPipeline
    ) -> tuple[FrameMessage, PreprocessedFrame] | None:
        """Return the newest valid frame of `messages`, which are oldest first, preprocessed.

        Return None if none is found within `budget_ns`, since corrupt JPEGs can be slow to fail.
        """
        deadline_ns = self._clock() + self._budget_ns
        for message in reversed(messages):
            try:
                return message, pipeline.preprocess_frame(message.decode_frame())
            except Exception as error:
                self.rejected_count += 1
                self._on_reject(f"Camera {message.camera!r}: {error}")
            if self._clock() > deadline_ns:
                break
        return None


class Camera:
    """Tracks whether usable frames arrive, and passes the newest to its `CameraPipeline`.

    It has no socket and reads no clock, so tests can replay any timing.
    """

    def __init__(
        self,
        name: str,
        models: "Mapping[str, Model]",
        config: Config,
        processor: FrameProcessor,
        logger: RateLimitedLogger,
    ) -> None:
        self.name = name
        self.state = SignalState.WAITING
        self.due_ns = 0  # when `step` must be called, even with no frames
        self.last_frame_ns = 0  # the arrival time of the last classified frame
        self.received_count = self.labelled_count = self.dropped_count = 0
        camera_config, self._timeouts = config.get_camera_config(name), Timeouts.from_config(config)
        self._processor, self._logger = processor, logger
        self._state_ends_ns = 0
        self._senders = SenderTracker(self._timeouts.timeout_ns, self._timeouts.late_ns)
        self._rate_limiter = _RateLimiter(camera_config.rate)
        self._last_sender: object = None
        self._last_loop_index = 0
        self._newest: tuple[FrameMessage, int]  # the last classified frame, and its number
        self._model_names = camera_config.models or ()
        settings = config.get_pipeline_settings(name, self._timeouts.timeout_ns / 1e9)
        self.pipeline = CameraPipeline({key: models[key] for key in self._model_names}, settings)

    def step(self, frames: Sequence[FrameMessage], now_ns: int) -> Publication | None:
        """Return the message that is due, given the frames since the last step, oldest first."""
        if frames and (publication := self._process_frames(frames, now_ns)):
            return publication
        if now_ns < self.due_ns:
            return None
        if self._is_live(now_ns):  # so it is the keyframe that has expired
            self.due_ns = self._state_ends_ns
            results = self.pipeline.refresh_results(now_ns / 1e9)
            return self._build_publication(results) if results else None
        if now_ns >= self._state_ends_ns:
            self.state = SignalState.TIMEOUT if self.labelled_count else SignalState.WAITING
        self.pipeline.reset()
        self.due_ns = now_ns + self._timeouts.repeat_ns
        message = LabelMessage.no_signal(self.name, self.state.value, self.pipeline.model_ids)
        return Publication(message)

    def finish_job(self, job: "BackboneJob", now_ns: int) -> Publication | None:
        """Accept a job that has run. Return the newest frame's message if the job revised it."""
        results = self.pipeline.finish_job(job, now_ns / 1e9)
        return self._build_publication(results) if results and self._is_live(now_ns) else None

    def get_keyframe_age_ms(self, now_ns: int) -> int:
        """Return the age of the keyframe that the current labels rely on, or 0 if there is none."""
        if self.pipeline.scheduler.label_expires_s == inf:
            return 0
        # `due_ns` is the keyframe's expiry, which is one timeout after its frame arrived.
        return ceil((now_ns - (self.due_ns - self._timeouts.timeout_ns)) / 1e6)

    def drop_frames(self, frames: Sequence[FrameMessage]) -> None:
        """Count `frames` as received and dropped, without processing them."""
        self.received_count += len(frames)
        self.dropped_count += len(frames)

    def set_models(self, models: "Mapping[str, Model]") -> None:
        """Switch to those of `models` that this camera is configured to run."""
        self.pipeline.set_models({name: models[name] for name in self._model_names})

    def _is_live(self, now_ns: int) -> bool:
        return self.state is SignalState.LIVE and now_ns < self._state_ends_ns

    def _process_frames(self, frames: Sequence[FrameMessage], now_ns: int) -> Publication | None:
        """Classify the newest usable frame, if the rate limit allows, and count the others."""
        first_index, rejected_before = self.received_count, self._processor.rejected_count
        self.received_count += len(frames)
        usable, newest = self._filter_frames(frames, now_ns), None
        if usable and self._rate_limiter.is_allowed(usable[-1].arrived_ns):
            newest = self._processor.preprocess_newest(usable, self.pipeline)
        elif usable and isinstance(usable[-1].payload, Frame):  # so it needs no decoding
            with suppress(Exception):  # the error is reported when such a frame is classified
                self.pipeline.track_skipped_frame(usable[-1].payload, usable[-1].arrived_ns / 1e9)
        rejected_count = self._processor.rejected_count - rejected_before
        self.dropped_count += len(frames) - bool(newest) - rejected_count
        if not newest:
            return None
        frame, preprocessed = newest
        return self._classify_frame(frame, preprocessed, first_index + frames.index(frame), now_ns)

    def _filter_frames(self, frames: Sequence[FrameMessage], now_ns: int) -> list[FrameMessage]:
        """Return the frames that may be classified.

        A late or conflicting frame discards those before it. Unless a usable frame follows, it
        also changes the state, which withdraws the label.
        """
        usable: list[FrameMessage] = []
        fault = None
        for frame in frames:
            validity = self._senders.check_frame(frame)
            if validity is FrameValidity.USABLE:
                fault = None
                if now_ns - frame.arrived_ns < self._timeouts.timeout_ns:
                    usable.append(frame)
            elif validity is not FrameValidity.UNDETERMINED:
                fault, usable = validity, []
        if fault:
            self._enter_fault_state(*_SIGNAL_FAULTS[fault], now_ns)
        return usable

    def _enter_fault_state(self, state: SignalState, warning: str, now_ns: int) -> None:
        """Hold `state` for one timeout, and log `warning`. A new state is published at once."""
        if state is not self.state:
            self.due_ns = now_ns
        self.state, self._state_ends_ns = state, now_ns + self._timeouts.timeout_ns
        self._logger.warn(state.value, f"Camera {self.name!r} {warning}", now_ns)

    def _classify_frame(
        self, frame: FrameMessage, preprocessed: PreprocessedFrame, arrival_index: int, now_ns: int
    ) -> Publication:
        """Run the pipeline's stateful stages on `frame`, and mark the signal as live."""
        if frame.loop_index != self._last_loop_index:
            self.pipeline.freeze_detector.reset()  # a looping file repeats its frames on purpose
        is_new_view = frame.sender != self._last_sender
        self._last_sender, self._last_loop_index = frame.sender, frame.loop_index
        frame_s, now_s = frame.arrived_ns / 1e9, now_ns / 1e9
        results = self.pipeline.process_frame(preprocessed, frame_s, now_s, is_new_view)

        self.state, self.last_frame_ns = SignalState.LIVE, frame.arrived_ns
        self._state_ends_ns = frame.arrived_ns + self._timeouts.timeout_ns
        self.labelled_count += 1
        self._rate_limiter.record_frame(frame.arrived_ns)
        self._newest = frame, arrival_index if frame.frame is None else frame.frame
        return self._build_publication(results)

    def _build_publication(self, results: Results) -> Publication:
        """Return the newest frame's message, and schedule the next step for when it expires."""
        frame, frame_number = self._newest
        self.due_ns = self._state_ends_ns
        if (expires_s := self.pipeline.scheduler.label_expires_s) < inf:
            self.due_ns = min(self.due_ns, ceil(expires_s * 1e9))
        message = LabelMessage.from_results(results, self.pipeline.model_ids, frame_number)
        message.camera = self.name
        has_timestamp = frame.captured_ns is not None
        message.captured_ns = frame.captured_ns if has_timestamp else frame.arrived_wall_ns
        return Publication(message, frame)


class _RateLimiter:
    """Limits classification to `rate` frames per second. None or 0 means no limit."""

    def __init__(self, rate: float | None) -> None:
        self._period_ns = int(1e9 / rate) if rate else 0
        self._next_ns = 0

    def is_allowed(self, now_ns: int) -> bool:
        return now_ns >= self._next_ns

    def record_frame(self, now_ns: int) -> None:
        # Without half a period of slack, jitter would halve the rate of a camera at the limit.
        self._next_ns = max(self._next_ns + self._period_ns, now_ns + self._period_ns // 2)
