"""Loads models in the background, so that the main loop can keep labelling or be stopped."""

from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING

from scenewise.model_format.archive import ModelFile
from scenewise.runtime.config import Config
from scenewise.runtime.operating_conditions import check_required_labels

if TYPE_CHECKING:
    from scenewise.inference.model_set import ModelSet


def load_models(config: Config) -> "ModelSet":
    """Return all models of `config`. Raises if one is invalid or lacks a required label."""
    for path in config.models.values():
        if not Path(path).is_file():
            ModelFile.read(path)  # raises now, before the slow imports below
    from scenewise.backends.execution_provider import Provider
    from scenewise.backends.subprocess_session import SESSION_CREATION_HOLDS_GIL
    from scenewise.inference.model_set import load

    if provider := Provider.parse(config.provider):
        provider = replace(provider, in_subprocess=SESSION_CREATION_HOLDS_GIL)
    models = load(config.models, thresholds=config.thresholds, provider=provider)
    check_required_labels(config.require, models)
    return models


def load_models_async(config: Config) -> "Future[ModelSet]":
    """Start `load_models` on a daemon thread, and return its future."""
    future: Future[ModelSet] = Future()

    def load_into_future() -> None:
        try:
            future.set_result(load_models(config))
        except Exception as error:
            future.set_exception(error)

    # An executor would join its thread at exit, and compiling the kernels can take a minute.
    Thread(target=load_into_future, name="loader", daemon=True).start()
    return future
