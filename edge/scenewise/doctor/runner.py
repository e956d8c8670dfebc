"""Runs the checks in order. Libraries are imported only after their own checks have passed."""

from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Literal, NamedTuple

from scenewise.common.sanitization import redact_credentials
from scenewise.doctor import CheckWarning, machine
from scenewise.errors import ScenewiseError


class CheckResult(NamedTuple):
    """The outcome of one check. The message of a warning or failure includes the remedy."""

    status: Literal["ok", "warn", "FAIL"]
    subject: str
    message: str


def run_checks(
    flags: Mapping[str, Any], config_path: Path | None, snapshot_path: Path | None, allow_io: bool
) -> Iterator[CheckResult]:
    """Yield the result of each check as it finishes: the machine's, then the configuration's.

    `flags` (see `parse_overrides`) and `config_path` are the settings of `scenewise run` to check.
    The models' input images are saved to `snapshot_path`. If `allow_io` is false, no camera,
    endpoint or output is opened.
    """
    yield _run_check("cores", machine.check_cores)
    has_broken_library = False
    for module in machine.LIBRARIES:
        yield (result := _run_check(module, machine.check_library, module))
        has_broken_library |= result.status == "FAIL"
    if has_broken_library:  # all other checks need the libraries
        return
    yield _run_check("processor", machine.check_processor)
    yield _run_check("cache", machine.check_compile_cache)
    for entry_point in entry_points(group="scenewise.checks"):
        yield _run_check(entry_point.name, lambda plugin: plugin.load()(), entry_point)
    try:
        yield from _run_vehicle_checks(flags, config_path, snapshot_path, allow_io)
    except Exception as error:  # from an import, or other code between the checks
        yield _convert_error("vehicle", error)


def _run_vehicle_checks(
    flags: Mapping[str, Any], config_path: Path | None, snapshot_path: Path | None, allow_io: bool
) -> Iterator[CheckResult]:
    """Check the settings, models, outputs, cameras and endpoints that the arguments name."""
    from scenewise.doctor import outputs, snapshot
    from scenewise.runtime.config import load_config
    from scenewise.runtime.overrides import parse_overrides

    needs_model = bool(config_path or flags.get("model") or flags.get("require"))
    try:
        if not ((overrides := parse_overrides(flags)) or config_path or snapshot_path):
            return
        config = load_config(config_path, needs_model, **overrides)
    except ScenewiseError as error:
        yield _convert_error("settings", error)
        return

    from scenewise.doctor.vehicle import VehicleChecker  # slow: it compiles the kernels

    vehicle = VehicleChecker(config)
    if config_path or flags.get("keys"):
        yield _run_check("settings", vehicle.check_settings)
    if needs_model:
        yield _run_check("model", vehicle.check_models)
    if vehicle.models:
        yield _run_check("training", vehicle.check_training)
    if len(vehicle.models) > 1:
        yield _run_check("sharing", vehicle.check_sharing)
    if config.mavlink:
        yield _run_check("mavlink", outputs.check_mavlink, config, vehicle.models, allow_io)
    if config.metrics:
        yield _run_check("metrics", outputs.check_metrics, config, allow_io)
    if not allow_io:
        return
    if snapshot_path:
        try:
            snapshot.check_snapshot_path(snapshot_path)
        except Exception as error:
            snapshot_path = None
            yield _convert_error("snapshot", error)
    if config.record:
        yield _run_check("record", outputs.check_record_directory, Path(config.record))
    for name, camera in config.cameras.items():
        if camera.source:
            yield _run_check("camera", vehicle.check_source, name, camera.source)
    for endpoint in config.frames if config_path or flags.get("frames") else ():
        yield _run_check("frames", vehicle.check_sender, endpoint)
    if config.listen:
        yield _run_check("listen", vehicle.check_sender, config.listen, listen=True)
    if config_path or flags.get("labels"):
        yield _run_check("labels", vehicle.check_labels_endpoint)
    if snapshot_path:
        yield _run_check("snapshot", vehicle.save_snapshot, snapshot_path)


def _run_check(subject: str, check: Callable[..., str], *args: Any, **kwargs: Any) -> CheckResult:
    """Call `check`, and return its message or its exception as a result."""
    try:
        return CheckResult("ok", subject, check(*args, **kwargs))
    except Exception as error:  # a broken installation can raise anything
        return _convert_error(subject, error)


def _convert_error(subject: str, error: Exception) -> CheckResult:
    """Return `error` as a warning or failure, adding a remedy if it is not one of our errors."""
    if isinstance(error, ScenewiseError | OSError):
        message = str(error)
    elif isinstance(error, ImportError):
        message = f"{error}. Reinstall scenewise with its dependencies."
    else:
        cause = redact_credentials(f"{type(error).__name__}: {str(error).strip()}")
        message = f"The check crashed ({cause}). Fix any failures above, or reinstall scenewise."
    return CheckResult("warn" if isinstance(error, CheckWarning) else "FAIL", subject, message)
