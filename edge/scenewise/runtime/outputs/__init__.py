"""Destinations for labels besides the label socket. Each does its I/O on a background thread."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Protocol

from scenewise.errors import build_missing_dependency_error
from scenewise.runtime.config import Config
from scenewise.runtime.outputs.recorder import Recorder
from scenewise.transport.frame_message import FrameMessage
from scenewise.transport.label_message import LabelMessage

if TYPE_CHECKING:
    from scenewise.inference.model import Model
    from scenewise.runtime.camera_manager import CameraManager


class Output(Protocol):
    def set_models(self, models: "Mapping[str, Model]") -> None:
        """Switch to reloaded `models`. It is called before their first label is published."""

    def publish(self, message: LabelMessage, frame: FrameMessage | None) -> None:
        """Accept a message and its frame. It runs in the main loop, so must not block or raise."""

    def close(self) -> None:
        """Stop the output. It must return within a fraction of a second, even if I/O hangs."""


def open_outputs(config: Config, manager: "CameraManager", stack: ExitStack) -> list[Output]:
    """Return the outputs that `config` enables. `stack` closes them."""
    outputs: list[Output] = []

    def add_output(output: Output) -> None:
        outputs.append(stack.enter_context(closing(output)))

    if config.mavlink:
        add_output(import_output("mavlink").MavlinkOutput(config, manager.models))
    if config.metrics:
        add_output(import_output("metrics").MetricsOutput(config.metrics, config.insecure, manager))
    if config.record:
        add_output(Recorder(Path(config.record), int(config.record_mb * 1e6)))
    return outputs


def import_output(name: str) -> ModuleType:
    """Return the output module `name`, whose dependencies are in the extra of the same name."""
    try:
        return import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        raise build_missing_dependency_error(f"--{name}", error, name) from error
