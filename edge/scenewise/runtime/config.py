"""The settings of `scenewise run`: their schema, the TOML file, and validation."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from scenewise.common import model_names
from scenewise.common.config_parser import check_range, parse_config, read_toml
from scenewise.common.sanitization import redact_credentials
from scenewise.errors import ScenewiseError, format_suggestion
from scenewise.imaging.view import Region, View
from scenewise.pipeline.settings import PipelineSettings
from scenewise.quality.freeze_detector import FROZEN_AFTER_S
from scenewise.runtime.operating_conditions import Requirements, validate_requirements
from scenewise.sources.factory import is_file_source
from scenewise.transport import FRAMES_ENDPOINT, LABELS_ENDPOINT, MAX_CAMERAS, TIMEOUT_S
from scenewise.transport.frame_message import validate_camera_name

MAVLINK_CAMERA_REMEDY = (
    "Set `mavlink_camera`, or pass --mavlink-camera, to name the camera for the autopilot."
)


@dataclass(frozen=True)
class CameraConfig:
    """A `[cameras.NAME]` table. None means that the top-level setting applies."""

    source: str | None = None
    rate: float | None = None
    rotate: int | None = None
    region: Region | None = None
    topic: str | None = None
    models: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Config:
    """Each field is a key of the TOML file, and most are also flags. See docs/running.md."""

    model: str = ""  # `load_config` moves it to `models`, under the name ""
    models: dict[str, str] = field(default_factory=dict)
    require: Requirements = field(default_factory=dict)
    frames: tuple[str, ...] = ()
    listen: str | None = None
    source: tuple[str, ...] = ()  # `load_config` moves these to `cameras`
    loop: bool = False
    topic: str | None = None  # of sources that are ROS recordings
    labels: str = LABELS_ENDPOINT
    timeout: float = TIMEOUT_S
    frozen_after: float = FROZEN_AFTER_S
    late_after: float | None = None  # None means `timeout`
    thresholds: dict[str, float] = field(default_factory=dict)
    provider: str | None = None
    network_rate: float | None = None  # None means the model's default
    rate: float | None = None
    rotate: int | None = None
    region: Region | None = None
    cameras: dict[str, CameraConfig] = field(default_factory=dict)
    keys: str | None = None
    plain_frames: bool = False
    insecure: bool = False
    record: str | None = None
    record_mb: float = 1000
    metrics: str | None = None
    mavlink: str | None = None
    mavlink_camera: str | None = None
    mavlink_system: int = 1
    mavlink_component: int = 191  # MAV_COMP_ID_ONBOARD_COMPUTER
    mavlink_rate: float = 5
    class_codes: dict[str, int] = field(default_factory=dict)

    def get_camera_config(self, name: str | None) -> CameraConfig:
        """Return the settings of camera `name`, with top-level settings as the defaults."""
        values = vars(self.cameras[name]) if name in self.cameras else {}
        overrides = {key: value for key, value in values.items() if value is not None}
        models = tuple(self.models)
        default = CameraConfig(None, self.rate, self.rotate, self.region, self.topic, models)
        return replace(default, **overrides)

    def get_pipeline_settings(
        self, camera: str | None, timeout_s: float | None = None
    ) -> PipelineSettings:
        """Return the pipeline settings for `camera`. `timeout_s` overrides `timeout`."""
        config = self.get_camera_config(camera)
        times = {"timeout_s": timeout_s or self.timeout, "frozen_after_s": self.frozen_after}
        return PipelineSettings(config.rotate, config.region, self.network_rate, **times)


def load_config(path: Path | None = None, needs_model: bool = True, **flags: Any) -> Config:
    """Return the validated settings of the TOML file at `path`, overridden by `flags`.

    `thresholds` and `require` are merged key by key. Any other flag replaces the file's value.
    """
    config = _read_config_file(path) if path else Config()
    flags["thresholds"] = config.thresholds | dict(flags.get("thresholds", ()))
    flags["require"] = config.require | flags.get("require", {})
    config = replace(config, **flags)
    if config.model and "models" not in flags:
        config = replace(config, models={"": config.model})
    if config.models:
        config = _normalize_model_names(config)
    config = _move_sources_to_cameras(config)
    has_other_inputs = config.listen or any(camera.source for camera in config.cameras.values())
    default_frames = () if has_other_inputs else (FRAMES_ENDPOINT,)
    config = replace(config, frames=tuple(dict.fromkeys(config.frames)) or default_frames)
    if needs_model and not config.models:
        raise ScenewiseError("No model is named. Pass MODEL, or set `model` in the --config file.")
    _check_config(config)
    return config


def list_missing_model_warnings(config: Config) -> list[str]:
    """Return a warning for each required model that a configured camera does not run."""
    return [
        f"Camera {camera!r} does not run the required model {name}, so its messages never say "
        "`allowed`. Read another camera's messages, or add the model to this camera."
        for camera in config.cameras
        for name in config.require
        if name not in (config.get_camera_config(camera).models or ())
    ]


def _read_config_file(path: Path) -> Config:
    table = read_toml(path)
    _expand_shorthands(table)
    try:
        config = parse_config(Config, table, str(path))
    except ScenewiseError as error:  # the message may quote a URL
        raise ScenewiseError(redact_credentials(str(error))) from None
    if config.model and config.models:
        raise ScenewiseError(f"{path} has both `model` and [models]. Remove one of them.")
    return _resolve_paths(_move_sources_to_cameras(config), path.parent)


def _expand_shorthands(table: dict[str, Any]) -> None:
    """Rewrite, in place, the short forms that the file allows into the types of `Config`."""
    for key in ("frames", "source"):
        if isinstance(table.get(key), str):
            table[key] = [table[key]]
    if isinstance(table.get("require"), list | str):  # for a single unnamed model
        table["require"] = {"": table["require"]}
    if isinstance(table.get("require"), dict):
        for name, labels in table["require"].items():
            table["require"][name] = [labels] if isinstance(labels, str) else labels
    for key in ("thresholds", "class_codes"):
        if isinstance(table.get(key), dict):
            table[key] = model_names.flatten_class_table(table[key])


def _resolve_paths(config: Config, directory: Path) -> Config:
    """Resolve paths against `directory`, because a service's working directory is arbitrary."""

    def resolve(path: Any) -> Any:
        return path and str(directory / os.path.expanduser(path))  # noqa: PTH111 - Path's can raise

    cameras = dict(config.cameras)
    for name, camera in config.cameras.items():
        if camera.source and is_file_source(camera.source):
            cameras[name] = replace(camera, source=resolve(camera.source))
    paths = {key: resolve(getattr(config, key)) for key in ("model", "keys", "record")}
    models = {name: resolve(path) for name, path in config.models.items()}
    return replace(config, cameras=cameras, models=models, **paths)


def _normalize_model_names(config: Config) -> Config:
    """Normalize the names in `models`, and check those that `cameras` and `require` refer to."""
    models, cameras = model_names.validate_model_paths(config.models.items()), dict(config.cameras)
    for camera_name, camera in config.cameras.items():
        if camera.models is None:
            continue
        key = f"`cameras.{camera_name}.models`"
        if not (names := tuple(dict.fromkeys(map(model_names.normalize_name, camera.models)))):
            raise ScenewiseError(f"{key} is empty. List a model, or remove it to run all models.")
        for name in names:
            model_names.check_model_name(name, models, key)
        cameras[camera_name] = replace(camera, models=names)
    requirements = validate_requirements(config.require, models)
    return replace(config, model="", models=models, cameras=cameras, require=requirements)


def _move_sources_to_cameras(config: Config) -> Config:
    """Move each [NAME=]SOURCE of `source` to `cameras`. Unnamed ones are camera0, camera1..."""
    cameras, used_names, unnamed_count = dict(config.cameras), set(), 0
    for argument in config.source:
        match = re.fullmatch(r"([^=:/]+)=(.+)", argument, re.DOTALL)
        if match and not os.path.exists(argument):  # noqa: PTH110 - Path raises on a long command
            name, source = match.groups()
        else:
            name, source, unnamed_count = f"camera{unnamed_count}", argument, unnamed_count + 1
        if name in used_names:
            raise ScenewiseError(f"Two sources are named {name!r}. Give each its own name.")
        used_names.add(name)
        cameras[name] = replace(cameras.get(name, CameraConfig()), source=source)
    return replace(config, source=(), cameras=cameras)


def _check_config(config: Config) -> None:
    check_range("timeout", config.timeout, 0.05, 3600)
    check_range("frozen_after", config.frozen_after, 0, 86_400)
    check_range("late_after", config.late_after or 0, 0, 3600)
    check_range("network_rate", config.network_rate or 0, 0, 1000)
    check_range("record_mb", config.record_mb, 0.1, 10**7)
    check_range("mavlink_system", config.mavlink_system, 1, 255)
    check_range("mavlink_component", config.mavlink_component, 1, 255)
    check_range("mavlink_rate", config.mavlink_rate, 1, 50)
    if len(config.cameras) > MAX_CAMERAS:
        raise ScenewiseError(f"The limit is {MAX_CAMERAS} cameras. Run a second runtime for more.")
    _check_class_codes(config)
    for name in config.cameras:
        validate_camera_name(name)
    _check_mavlink_camera(config)
    for camera in map(config.get_camera_config, (None, *config.cameras)):
        View().with_overrides(camera.rotate, camera.region)  # raises if either is invalid
        if camera.rate is not None and not camera.rate * config.timeout >= 2:
            raise ScenewiseError(
                f"With rate={camera.rate:g} Hz and timeout={config.timeout:g} s, labels could "
                "expire between frames. Raise either until rate × timeout is at least 2."
            )


def _check_class_codes(config: Config) -> None:
    for class_name, code in config.class_codes.items():
        check_range(f"class_codes.{class_name}", code, 1, 999_999)
    for model_name in config.models or [""]:
        codes = model_names.select_model_entries(config.class_codes, model_name, config.models)
        if len(set(codes.values())) < len(codes):
            raise ScenewiseError("Two classes share a code in class_codes. Give each its own.")


def _check_mavlink_camera(config: Config) -> None:
    name = config.mavlink_camera
    if config.mavlink and not name and len(config.cameras) > 1:
        raise ScenewiseError(
            f"MAVLink reports one camera, but there are {len(config.cameras)}: "
            f"{', '.join(map(repr, config.cameras))}. {MAVLINK_CAMERA_REMEDY}"
        )
    # A ZeroMQ sender chooses its own camera name, so with one any name is possible.
    if name and name not in config.cameras and not (config.frames or config.listen):
        raise ScenewiseError(
            f"`mavlink_camera` is {name!r}, but no source has that name. "
            + format_suggestion(name, config.cameras)
        )
