"""Parses and validates the names that users give to models, as in NAME=FILE and MODEL.CLASS.

A single model needs no name. Its name is then the empty string.
"""

import os
import re
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from scenewise.errors import ScenewiseError, format_suggestion

MAX_MODELS = 32
_NAME_PATTERN = re.compile(r"\w[\w-]{0,63}")  # no dot, which is the separator in MODEL.CLASS

T = TypeVar("T")


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC, which model files use. Accents then have one encoding."""
    return unicodedata.normalize("NFC", name)


def compute_default_code(class_name: str) -> int:
    """Return a class's MAVLink code. Autopilot scripts contain it, so it must never change.

    Six digits are exact in a float32, and are not rounded by a display that uses `%g`.
    """
    return 100_000 + zlib.crc32(normalize_name(class_name).encode()) % 900_000


def split_model_argument(text: str) -> tuple[str, str]:
    """Return (NAME, FILE) for NAME=FILE, or else ("", text). An existing path is never split."""
    name, equals, path = text.partition("=")
    if not equals or not name or re.search(r"[/:]", name) or os.path.exists(text):  # noqa: PTH110
        return "", text
    return name, os.path.expanduser(path)  # noqa: PTH111 - not every shell expands ~ after a `=`


def validate_model_paths(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Return the (name, path) `pairs` as a dict with normalized names, or raise ScenewiseError."""
    pairs = [(normalize_name(name), path) for name, path in pairs]
    names = [name for name, _ in pairs]
    if not 0 < len(names) <= MAX_MODELS:
        raise ScenewiseError(f"{len(names)} models are named. Give from 1 to {MAX_MODELS}.")
    if any("://" in str(path) for _, path in pairs):
        raise ScenewiseError("MODEL must be a file on this machine. Pass a camera as --source URL.")
    if len(names) > 1 and "" in names:
        raise ScenewiseError(
            "Several models need a name each, as in surface=s.model weather=w.model."
        )
    for index, (name, path) in enumerate(pairs):
        if name and not _NAME_PATTERN.fullmatch(name):
            raise ScenewiseError(
                f"{name!r} cannot name a model. Use up to 64 letters, digits, `_` and `-`."
            )
        if name.casefold() in map(str.casefold, names[:index]):
            raise ScenewiseError(f"Two models are named {name!r}. Give each a unique name.")
        if not path:
            raise ScenewiseError(f"The model {name!r} has no file. Give one, as in NAME=FILE.")
    return dict(pairs)


def check_model_name(name: str, model_names: Collection[str], source: str) -> None:
    """Raise ScenewiseError unless `name` is in `model_names`. `source` is the flag or key."""
    if name in model_names:
        return
    if "" in model_names:
        raise ScenewiseError(
            f"{source} names the model {name!r}, but the only model has no name. "
            f"Pass it as {name}=FILE."
        )
    problem = f"names the unknown model {name!r}" if name else "must name its model"
    raise ScenewiseError(f"{source} {problem}. {format_suggestion(name, model_names)}")


def format_model_ids(models: Mapping[str, Any]) -> str:
    """Return "NAME=ID, NAME=ID" for `models`, or only the ID of an unnamed model."""
    return ", ".join(f"{name}={model.id}" if name else model.id for name, model in models.items())


def flatten_class_table(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return `table` with each {MODEL: {CLASS: value}} rewritten as {"MODEL.CLASS": value}.

    TOML parses an unquoted dotted key into the nested form.
    """
    flat_table: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat_table |= {f"{key}.{class_name}": item for class_name, item in value.items()}
        else:
            flat_table[key] = value
    return flat_table


def select_model_entries(
    table: Mapping[str, T], model_name: str, model_names: Collection[str]
) -> dict[str, T]:
    """Return the entries of `table` that apply to `model_name`, keyed by class name.

    A CLASS key applies to every model. A MODEL.CLASS key applies to one, and takes precedence.
    """
    shared_entries, model_entries = {}, {}
    for key, value in table.items():
        prefix, dot, class_name = normalize_name(key).partition(".")
        if not (dot and prefix and prefix in model_names):
            shared_entries[normalize_name(key)] = value
        elif prefix == model_name:
            model_entries[class_name] = value
    return shared_entries | model_entries
