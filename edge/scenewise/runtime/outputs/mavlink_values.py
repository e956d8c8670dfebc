"""Encodes a label message as MAVLink NAMED_VALUE_FLOAT values, and schedules their sending."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from scenewise.common.model_names import compute_default_code, normalize_name, select_model_entries
from scenewise.errors import format_suggestion
from scenewise.runtime.config import Config
from scenewise.transport.label_message import LabelMessage, ModelResult

if TYPE_CHECKING:
    from scenewise.inference.model import Model

# No status is 0, because ground stations display 0 for a value that they have not received.
STATUS_CODES = {"ok": 1, "unknown": 2, "blind": 3, "no_signal": 4}
_NO_SIGNAL = ModelResult.no_signal("expired")

ClassCodes = dict[str, dict[str, int]]  # by model name, then class name


class ValueGroup(NamedTuple):
    """The values of one model, or the single value of `allowed`."""

    values: list[tuple[bytes, float]]  # (name, value), in the order of sending
    is_ok: bool  # the status is `ok`, or operation is allowed
    text: str  # for STATUSTEXT: the label, the status, or whether operation is allowed
    has_failed: bool = False  # the status is `blind` or `no_signal`


def assign_class_codes(config: Config, models: "Mapping[str, Model]") -> ClassCodes:
    """Return each class's code: the one pinned in `class_codes`, or the default for its name.

    If that default is pinned, or is another class's default too, the class is omitted. Choosing
    between them, or choosing a free code, would make a code depend on the model's other classes.
    """
    codes = {}
    for model_name, model in models.items():
        pinned = select_model_entries(config.class_codes, model_name, models)
        defaults = {name: compute_default_code(name) for name in model.classes}
        use_counts = Counter([*defaults.values(), *pinned.values()])
        codes[model_name] = {
            name: pinned.get(name, code)
            for name, code in defaults.items()
            if name in pinned or use_counts[code] == 1
        }
    return codes


def format_codes(codes: ClassCodes) -> str:
    """Return a comma-separated list of `[MODEL.]CLASS CODE`."""
    return ", ".join(
        f"{_qualify_class(model_name, class_name)} {code}"
        for model_name, model_codes in codes.items()
        for class_name, code in model_codes.items()
    )


def find_code_problems(config: Config, models: "Mapping[str, Model]") -> list[str]:
    """Return a message for each class with no code, and each pinned code with no class."""
    codes = assign_class_codes(config, models)
    pairs = [(model_name, name) for model_name in models for name in models[model_name].classes]
    valid_keys = [name for _, name in pairs] + [_qualify_class(*pair) for pair in pairs]
    collisions = [
        f"The class {_qualify_class(model_name, name)!r} is sent over MAVLink as no_signal, "
        f"because its default code {compute_default_code(name)} is also another class's. "
        "Set its code in class_codes."
        for model_name, name in pairs
        if name not in codes[model_name]
    ]
    return collisions + [
        f"class_codes has {key!r}, but no model does. {format_suggestion(key, valid_keys)}"
        for key in config.class_codes
        if normalize_name(key) not in valid_keys
    ]


def _qualify_class(model_name: str, class_name: str) -> str:
    return f"{model_name}.{class_name}" if model_name else class_name


def build_value_groups(
    message: LabelMessage, model_names: Sequence[str], codes: ClassCodes, has_requirements: bool
) -> list[ValueGroup]:
    """Return a group for each of `model_names`, after one for `allowed` if `has_requirements`.

    A label with no code, after a collision or a reload without its class, is sent as `no_signal`.
    """
    results, groups, is_allowed = message.get_model_results(), [], bool(message.allowed)
    for model_number, name in enumerate(model_names, 1):
        result = results.get(name, _NO_SIGNAL)
        if result.label is not None and result.label not in codes[name]:
            result, is_allowed = _NO_SIGNAL, False
        groups.append(_build_model_group(model_number, result, codes[name].get(result.label, 0)))
    if has_requirements:
        text = "allowed" if is_allowed else "not allowed"
        groups.insert(0, ValueGroup([(b"SCN_ALLOW", is_allowed)], is_allowed, text))
    return groups


def _build_model_group(model_number: int, result: ModelResult, class_code: int) -> ValueGroup:
    """Order the values so that a receiver never holds the status `ok` without a class."""
    names = [b"SCN_STATUS", b"SCN_CLASS", b"SCN_CONF"]
    if model_number > 1:  # PX4 truncates names to nine characters
        names = [b"SC%02d_%s" % (model_number, suffix) for suffix in (b"STAT", b"CLAS", b"CONF")]
    numbers = STATUS_CODES[result.status], class_code, result.confidence or 0
    status, *label = zip(names, numbers, strict=True)
    is_ok, has_failed = result.status == "ok", result.status in ("blind", "no_signal")
    values = [*label, status] if is_ok else [status, *label]
    return ValueGroup(values, is_ok, result.label or result.status, has_failed)


class ValueScheduler:
    """Sends the groups round-robin, one value at a time.

    A group that was last queued as ok, and has changed since, preempts the queue: first those that
    are no longer ok, and then those whose class has changed.
    """

    def __init__(self) -> None:
        self._round_robin_index = -1
        self._ok_texts: dict[int, str] = {}  # by index, of the groups last queued as ok
        self._queue: list[tuple[int, tuple[int, bytes, float]]] = []  # (group index, its value)

    def pop_value(self, groups: Sequence[ValueGroup], boot_ms: int) -> tuple[int, bytes, float]:
        """Return (`boot_ms` when its group was queued, name, value) of the value to send now."""
        stale_indices = (
            index
            for index, group in enumerate(groups)
            if index in self._ok_texts and not (group.is_ok and group.text == self._ok_texts[index])
        )
        due_index = min(stale_indices, key=lambda index: groups[index].is_ok, default=None)
        if due_index is None and not self._queue:
            due_index = self._round_robin_index = (self._round_robin_index + 1) % len(groups)
        if due_index is not None:
            if (group := groups[due_index]).is_ok:
                self._ok_texts[due_index] = group.text
            else:
                self._ok_texts.pop(due_index, None)
            entries = [(due_index, (boot_ms, *value)) for value in group.values]
            self._queue = entries + [entry for entry in self._queue if entry[0] != due_index]
        return self._queue.pop(0)[1]
