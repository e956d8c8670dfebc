"""Tells a drone or a car what kind of scene its camera sees, and when nobody knows."""

import os

TYPE_CHECKING = False  # without importing `typing`
if TYPE_CHECKING:
    from typing import Any

    from scenewise.errors import BadFrame, ScenewiseError
    from scenewise.imaging.view import View
    from scenewise.inference.model_set import load
    from scenewise.transport.subscriber import subscribe

__all__ = ["BadFrame", "ScenewiseError", "View", "load", "subscribe"]

# ONNX Runtime reads this once, on import; a board must contact nothing by itself.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that a subscriber never loads Numba, OpenCV or ONNX Runtime, and
# `run` can install its signal handlers at once.
_MODULE_BY_NAME = {
    "BadFrame": "errors",
    "ScenewiseError": "errors",
    "View": "imaging.view",
    "load": "inference.model_set",
    "subscribe": "transport.subscriber",
}


def __getattr__(name: str) -> "Any":
    from importlib import import_module

    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'scenewise' has no attribute {name!r}")
    return getattr(import_module(f"scenewise.{_MODULE_BY_NAME[name]}"), name)
