"""Converts command-line flags to overrides of the settings file."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from scenewise.common.model_names import split_model_argument, validate_model_paths
from scenewise.runtime.config import Config
from scenewise.runtime.operating_conditions import parse_requirements


def parse_overrides(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `load_config` for the flags that were given.

    `flags` is keyed by the fields of Config; other keys are ignored. `model` is a list of
    [NAME=]FILE, and `require` a list of [NAME=]LABEL,... A value of None or False means that the
    flag was omitted, so it does not override the settings file.
    """
    values = {field.name: flags.get(field.name) for field in fields(Config)}
    if model_arguments := values.pop("model"):
        values["models"] = validate_model_paths(map(split_model_argument, model_arguments))
    if values["require"]:
        values["require"] = parse_requirements(values["require"])
    return {key: value for key, value in values.items() if value is not None and value is not False}
