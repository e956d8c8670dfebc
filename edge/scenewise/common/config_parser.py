"""Parses TOML files into dataclasses, with error messages that name the invalid key.

No library is used: msgspec ignores a dataclass's unknown keys, and the hooks that cattrs needs
would be longer than this module.
"""

import dataclasses
import json
import math
import sys
from os.path import expanduser  # unlike Path.expanduser, it does not raise on an unknown ~name
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from scenewise.errors import ScenewiseError, format_suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_FILE_BYTES = 2**20
_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "a quoted string"}

T = TypeVar("T")


def read_toml(path: str | Path) -> dict[str, Any]:
    """Return the top-level table of a UTF-8 TOML file of up to 1 MiB, or raise ScenewiseError."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ScenewiseError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ScenewiseError(f"{path} is over 1 MiB, too large for a TOML file. Check the path.")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ScenewiseError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ScenewiseError(f"{path} is not valid TOML: {error}. Correct the syntax.") from None


def parse_config(config_type: type[T], table: Any, source: str, directory: Path = Path()) -> T:
    """Return an instance of the dataclass `config_type`, with type-checked values from `table`.

    `source` prefixes error messages; it is usually the file name. `Path` fields are relative to
    `directory`. `false` sets an optional field to None, because TOML has no null.
    """
    try:
        return _parse_value(config_type, table, "", directory)
    except ScenewiseError as error:
        raise ScenewiseError(f"{source}: {error}") from None


def serialize_config(config: Any) -> dict[str, Any]:
    """Return the dataclass `config` as a JSON-compatible table, for storage in a model file.

    Each `Path` is reduced to its file name, so that no path of the training machine is stored.
    """
    return json.loads(json.dumps(dataclasses.asdict(config), default=lambda path: path.name))


def check_range(key: str, value: float, low: float, high: float) -> None:
    """Raise ScenewiseError unless `low <= value <= high`.

    If a `__post_init__` calls it, `parse_config` adds the file and the table to the message.
    """
    if not low <= value <= high:
        raise ScenewiseError(f"`{key}` is {value}, but must be from {low} to {high}.")


def _parse_value(hint: Any, value: Any, key: str, directory: Path) -> Any:
    """Convert `value` to the type annotation `hint`. `key` is its dotted name, for messages."""
    origin, args = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return _parse_union(args, value, key, directory)
    if dataclasses.is_dataclass(hint):
        return _parse_dataclass(hint, _require_type(value, dict, "a table", key), key, directory)
    if origin is Literal:
        if value not in args or isinstance(value, bool):
            suggestion = format_suggestion(str(value), map(str, args))
            raise ScenewiseError(f"`{key}` cannot be {value!r}. {suggestion}")
        return value
    if hint is Path:
        path = _require_type(value, str, "a quoted path", key)
        return directory / expanduser(path)  # noqa: PTH111
    if origin is dict:
        items = _require_type(value, dict, "a table", key).items()
        return {k: _parse_value(args[1], v, f"{key}.{k}", directory) for k, v in items}
    if origin in (list, tuple):
        _require_type(value, (list, tuple), "an array in square brackets", key)
        hints = args[:1] * len(value) if origin is list or args[-1] is ... else args
        if len(hints) != len(value):
            raise ScenewiseError(f"`{key}` has {len(value)} values, but needs {len(hints)}.")
        pairs = zip(hints, value, strict=True)
        return origin(_parse_value(item_hint, item, key, directory) for item_hint, item in pairs)
    if hint is float and type(value) is int and abs(value) < sys.float_info.max:
        return float(value)
    if type(value) is not hint or (hint is float and math.isnan(value)):
        raise ScenewiseError(f"`{key}` is {value!r}, but must be {_TYPE_NAMES[hint]}.")
    return value


def _parse_union(hints: tuple[Any, ...], value: Any, key: str, directory: Path) -> Any:
    """Convert `value` to the first of the type annotations `hints` that accepts it."""
    if NoneType in hints and (value is None or (value is False and bool not in hints)):
        return None
    errors = []
    for hint in hints:
        if hint is not NoneType:
            try:
                return _parse_value(hint, value, key, directory)
            except ScenewiseError as error:
                errors.append(error)
    # Unions list their string literals last, as in `int | Literal["auto"]`.
    is_keyword = isinstance(value, str) and not value.isdigit()
    raise errors[-1 if is_keyword else 0]


def _parse_dataclass(cls: Any, table: dict[str, Any], key: str, directory: Path) -> Any:
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    prefix, hints = f"{key}." if key else "", get_type_hints(cls)
    for name in table.keys() - fields.keys():
        raise ScenewiseError(f"unknown key `{prefix}{name}`. {format_suggestion(name, fields)}")
    for name, field in fields.items():
        if name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise ScenewiseError(f"`{prefix}{name}` is missing. Add it.")
    values = {k: _parse_value(hints[k], v, prefix + k, directory) for k, v in table.items()}
    try:
        return cls(**values)
    except ScenewiseError as error:
        raise ScenewiseError(f"in [{key}], {error}" if key else str(error)) from None


def _require_type(value: Any, expected: type | tuple[type, ...], type_name: str, key: str) -> Any:
    """Return `value`, or raise ScenewiseError if it is not an instance of `expected`."""
    if not isinstance(value, expected):
        raise ScenewiseError(f"`{key}` is {value!r}, but must be {type_name}.")
    return value
