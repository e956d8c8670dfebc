"""Checks of a `scenewise run` configuration: its models, cameras and endpoints."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path

import zmq

from scenewise.decision.results import Result
from scenewise.diagnostics.claims import format_claim_with_warnings, list_limitations
from scenewise.diagnostics.sharing_report import format_shared_stages
from scenewise.doctor import CheckWarning, snapshot
from scenewise.errors import ScenewiseError
from scenewise.imaging.resize import ResizedImage
from scenewise.inference.context import create_contexts
from scenewise.inference.model import Model
from scenewise.inference.model_set import ModelSet
from scenewise.runtime.config import Config, list_missing_model_warnings
from scenewise.runtime.inputs import FrameInputs
from scenewise.runtime.loader import load_models
from scenewise.runtime.operating_conditions import is_allowed
from scenewise.sources import live
from scenewise.sources.factory import open_source
from scenewise.sources.playback import play_sources_in_background
from scenewise.sources.stride_estimation import check_stride
from scenewise.transport.frame_message import FrameMessage
from scenewise.transport.label_message import LabelMessage
from scenewise.transport.socket_factory import EndpointInUseError, SocketFactory
from scenewise.transport.subscriber import subscribe

_RESPONSE_TIMEOUT_S = 3.0
_WARM_UP_S = 1.0  # a camera's first frames are often dark, until auto-exposure converges

# An input reports a failure by logging it, or by passing an exception to a callback.
_InputErrors = list[logging.LogRecord | Exception]


class VehicleChecker:
    """The checks of one configuration.

    Order matters: `check_models` loads the models, the camera checks run them, and
    `save_snapshot` saves the images that those checks collected.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.models: Mapping[str, Model] = {}
        self._input_images: list[ResizedImage] = []

    def check_models(self) -> str:
        """Load the models, which runs their self-tests, and report their ids and classes."""
        self.models = load_models(self.config)
        return ". ".join(
            (f"{name}=" if name else "")
            + f"{model.id} passed its self-test; classes: {', '.join(model.classes)}"
            for name, model in self.models.items()
        )

    def check_training(self) -> str:
        """Report each model's precision claim. Warn if a model has limitations."""
        if limitations := [*list_limitations(self.models)]:
            raise CheckWarning(" ".join(limitations))
        return " ".join(
            (f"{name}: " if name else "") + format_claim_with_warnings(model.file.manifest)
            for name, model in self.models.items()
        )

    def check_sharing(self) -> str:
        """Report the stages that the models compute only once."""
        return format_shared_stages(self.models, self.config.get_pipeline_settings(None))

    def check_settings(self) -> str:
        """Validate the keys and the sources, without opening a camera or an endpoint."""
        SocketFactory(self.config.keys).close()
        for camera in map(self.config.get_camera_config, self.config.cameras):
            if camera.source:
                open_source(camera.source, topic=camera.topic)
        if warnings := list_missing_model_warnings(self.config):
            raise CheckWarning(" ".join(warnings))
        return "valid"

    def check_source(self, name: str, spec: str) -> str:
        """Capture a frame from the source `spec` as camera `name`, and classify it."""
        first_messages: list[FrameMessage] = []
        with self._open_inputs("scenewise.sources") as (inputs, errors):

            def deliver_frame(message: FrameMessage) -> None:
                if not first_messages:
                    first_messages.append(message)
                inputs.put(message)

            topic = self.config.get_camera_config(name).topic
            source = open_source(spec, topic=topic, skip_stride_check=True)
            remedy = "Check that the camera is on, and that nothing else is using it."
            with play_sources_in_background({name: source}, deliver_frame):
                (latest,) = _receive_latest_frames(inputs, errors, live.OPEN_TIMEOUT_S + 1, remedy)
        try:
            return self._check_frame(latest)  # first, so that a snapshot shows a stride mismatch
        finally:  # a stride error replaces any other outcome
            # Check both: the first frame may be dark, and the latest may have drifted into the
            # chroma planes.
            check_stride(name, spec, [first_messages[0].decode_frame(), latest.decode_frame()])

    def check_sender(self, endpoint: str, listen: bool = False) -> str:
        """Receive and classify a frame of each camera on `endpoint`.

        It connects to a PUB sender or, if `listen` is true, binds for REQ senders.
        """
        remedy = f"Start `scenewise camera` or an imageZMQ sender on {endpoint}."
        endpoints = ([], endpoint) if listen else ([endpoint], None)
        try:
            with self._open_inputs("scenewise.transport", *endpoints) as (inputs, errors):
                messages = _receive_latest_frames(inputs, errors, _RESPONSE_TIMEOUT_S, remedy)
        except EndpointInUseError:
            raise CheckWarning(
                f"{endpoint} is in use, perhaps by the runtime. Stop that to check the sender."
            ) from None
        return "; ".join(map(self._check_frame, messages))

    def check_labels_endpoint(self) -> str:
        """Report the runtime that publishes there. If none does, warn, or fail if none could."""
        config = self.config
        endpoint = config.labels.replace("//*:", "//127.0.0.1:")
        deadline_s = time.monotonic() + _RESPONSE_TIMEOUT_S
        with subscribe(endpoint, keys=config.keys) as subscriber:
            while message := subscriber.receive(deadline_s - time.monotonic()):
                if message.model:
                    summary = message.format_summary()
                    return f"model {message.model} is publishing on {endpoint}: {summary}"
        finding = f"No runtime publishes on {endpoint}."
        try:
            with closing(SocketFactory(config.keys, config.insecure)) as factory:
                factory.bind(zmq.PUB, config.labels)
        except ScenewiseError as error:
            raise ScenewiseError(
                f"{finding} If one should, check the address and --keys. "
                f"A new runtime could not bind it either: {error}"
            ) from None
        raise CheckWarning(f"{finding} It is free, so `scenewise run` can publish there.")

    def save_snapshot(self, path: Path) -> str:
        """Save the input images that the camera checks collected."""
        if not self._input_images:
            raise ScenewiseError(f"No image to save in {path}. Give a model and a working camera.")
        snapshot.save_snapshot(path, self._input_images)
        return f"{path} shows the model's input"

    @contextmanager
    def _open_inputs(
        self, logger_name: str, frames: Sequence[str] = (), listen: str | None = None
    ) -> Iterator[tuple[FrameInputs, _InputErrors]]:
        """Yield frame inputs on the given endpoints, and a list that collects their errors.

        Sources and sockets log a failure and retry, so only their log has the cause. The records
        of the logger `logger_name` therefore go to that list instead of the log.
        """
        config, logger = self.config, logging.getLogger(logger_name)
        handler = BufferingHandler(capacity=10**6)
        errors: list = handler.buffer
        logger.addHandler(handler)
        logger.propagate = False
        try:
            with closing(SocketFactory(config.keys, config.insecure)) as factory:
                inputs = FrameInputs(factory, frames, listen, config.plain_frames, errors.append)
                with closing(inputs):
                    yield inputs, errors
        finally:
            logger.propagate = True
            logger.removeHandler(handler)

    def _check_frame(self, message: FrameMessage) -> str:
        """Report the frame's format and results, and keep its input images. Warn unless `ok`."""
        frame = message.decode_frame()
        finding = f"{message.camera} gives {frame.width}×{frame.height} {frame.format}"
        if not self.models:
            return finding
        camera = self.config.get_camera_config(message.camera)
        models = ModelSet({name: self.models[name] for name in camera.models or ()})
        views = {
            name: model.view.with_overrides(camera.rotate, camera.region)
            for name, model in models.items()
        }
        contexts = create_contexts(frame, models, views).values()
        # Models with equal preprocessing share a context, whose image is kept once.
        self._input_images += {id(context): context.image for context in contexts}.values()
        results = models.classify_frame(frame, camera.rotate, camera.region)
        summary = ", ".join(map(_format_result, results, results.values()))
        if requirements := self.config.require:
            model_ids = {name: model.id for name, model in models.items()}
            label_message = LabelMessage.from_results(results, model_ids)
            summary += "; allowed" if is_allowed(requirements, label_message) else "; not allowed"
        if all(result.status == "ok" for result in results.values()):
            return f"{finding}: {summary}"
        raise CheckWarning(
            f"{finding}, but {summary}. Look at --snapshot, and check "
            "the lens, the pixel format, --rotate and --region."
        )


def _receive_latest_frames(
    inputs: FrameInputs, errors: _InputErrors, timeout_s: float, remedy: str
) -> list[FrameMessage]:
    """Return each camera's latest frame, `_WARM_UP_S` after the first frame or at the first error.

    If no frame arrives, raise ScenewiseError with the first of `errors`, or else with `remedy`.
    """
    inputs.register(poller := zmq.Poller())
    latest: dict[str, FrameMessage] = {}
    deadline_s = time.monotonic() + timeout_s
    while time.monotonic() < deadline_s:
        has_failed = bool(errors)  # read before polling: a last frame may just precede an error
        for camera, messages in inputs.drain(dict(poller.poll(50))).items():
            if not latest:
                deadline_s = time.monotonic() + _WARM_UP_S
            latest[camera] = messages[-1]
        inputs.maintain()
        if has_failed:
            break
    if latest:
        return list(latest.values())
    if errors:
        error = errors[0]
        raise ScenewiseError(str(error) if isinstance(error, Exception) else error.getMessage())
    raise ScenewiseError(f"No frame arrived in {timeout_s:g} s. {remedy}")


def _format_result(model_name: str, result: Result) -> str:
    prefix = f"{model_name} " if model_name else ""
    if result.status == "ok":
        return f"{prefix}{result.label} ({result.confidence:.2f})"
    return f"{prefix}is {result.status} ({result.reason})"
