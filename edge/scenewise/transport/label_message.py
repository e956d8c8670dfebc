"""The label message: a ZeroMQ topic and one JSON object."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any
from urllib.parse import quote

from scenewise.common.attribute_dict import AttributeDict
from scenewise.decision.results import Result, Status
from scenewise.errors import ScenewiseError
from scenewise.transport import MAX_CAMERAS

VERSION = 1
_OPTIONAL_KEYS = dict.fromkeys(["grid", "labels", "allowed"])  # omitted where they do not apply
_MODEL_KEYS = (*Result.__slots__, "model")

_get_result_values = attrgetter(*Result.__slots__)
_encode_json = json.JSONEncoder(check_circular=False).encode


class ModelResult(AttributeDict):
    """One model's part of a label message: the fields of its `Result`, and its ID as `model`."""

    @classmethod
    def no_signal(cls, reason: str, model: str | None = None) -> "ModelResult":
        """Return a result with the status `no_signal`."""
        return cls(dict.fromkeys(_MODEL_KEYS), status="no_signal", reason=reason, model=model)

    def format_summary(self) -> str:
        """Return the label and its confidence, or else the status and its reason."""
        if self.status == "ok":
            return f"{self.label} {self.confidence:.2f}"
        has_scores = self.status == "unknown" and self.reason != "pending"
        nearest = f"; nearest is {self.best}" if has_scores else ""
        return f"{self.status} ({self.reason}{nearest})"


@dataclass(kw_only=True)
class LabelMessage:
    """One camera's current result. `label` and `confidence` are None unless `status` is `ok`.

    The fields are the JSON keys, in order. docs/protocol.md defines them.
    """

    version: int = VERSION
    camera: str | None = None
    frame: int | None = None
    captured_ns: int | None = None
    status: Status = "no_signal"
    reason: str | None = None  # a `Reason`, or the cause of `no_signal`
    label: str | None = None
    confidence: float | None = None
    best: str | None = None
    scores: dict[str, float] | None = None
    novelty: float | None = None
    latency_ms: float | None = None
    monotonic_ns: int | None = None
    valid_ms: int | None = None
    model: str | None = None
    grid: dict[str, Any] | None = None
    labels: dict[str, ModelResult] | None = None  # of named models; the keys above are the first's
    allowed: bool | None = None  # only with `--require`

    @classmethod
    def from_result(cls, result: Result, model: str, frame: int | None = None) -> "LabelMessage":
        """Return a message, with no camera or timestamps, for the model whose ID is `model`."""
        return cls(
            frame=frame,
            status=result.status,
            reason=result.reason,
            label=result.label,
            confidence=result.confidence,
            best=result.best,
            scores=result.scores,
            novelty=result.novelty,
            model=model,
            grid=result.grid,
        )

    @classmethod
    def from_results(
        cls, results: Mapping[str, Result], model_ids: Mapping[str, str], frame: int | None = None
    ) -> "LabelMessage":
        """Return a message for the results of all models, in the order of `model_ids`.

        Both mappings are keyed by model name. A single unnamed model has the name "".
        """
        first_name = next(iter(model_ids))
        message = cls.from_result(results[first_name], model_ids[first_name], frame)
        if first_name:
            message.labels = {}
            for name, model_id in model_ids.items():
                values = *_get_result_values(results[name]), model_id
                message.labels[name] = ModelResult(zip(_MODEL_KEYS, values, strict=True))
        return message

    @classmethod
    def no_signal(
        cls, camera: str | None, reason: str, model_ids: Mapping[str, str]
    ) -> "LabelMessage":
        """Return a message in which every model of `model_ids` has the status `no_signal`."""
        first_name, first_id = next(iter(model_ids.items()))
        results = {name: ModelResult.no_signal(reason, model) for name, model in model_ids.items()}
        labels = results if first_name else None
        return cls(camera=camera, reason=reason, model=first_id, labels=labels)

    @classmethod
    def from_json(cls, text: bytes) -> "LabelMessage":
        """Parse a published message. Unknown keys, which a later release may add, are ignored."""
        try:
            values = _OPTIONAL_KEYS | json.loads(text)
            message = cls(**{field.name: values[field.name] for field in fields(cls)})
            if (labels := message.labels) is not None:
                message.labels = {name: ModelResult(result) for name, result in labels.items()}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ScenewiseError("This is not a label message. Check the endpoint.") from None
        has_times = isinstance(message.monotonic_ns, int) and isinstance(message.valid_ms, int)
        if message.version != VERSION or not (has_times and isinstance(message.camera, str | None)):
            raise ScenewiseError(
                f"This is not a label message of version {VERSION}. "
                "Run the same release of scenewise at both ends."
            )
        return message

    def to_json(self, **extra: object) -> str:
        """Return the message as one line of JSON, with `extra` as additional keys."""
        values = vars(self) | extra
        for key in _OPTIONAL_KEYS:
            if values[key] is None or values[key] == {}:
                del values[key]
        return _encode_json(values)

    @property
    def expires_ns(self) -> int:
        """The time at which the message expires, on the publisher's monotonic clock."""
        return (self.monotonic_ns or 0) + (self.valid_ms or 0) * 1_000_000

    def restamp(self, now_ns: int) -> "LabelMessage":
        """Return a copy to publish at `now_ns`, which expires no later than the original."""
        return replace(self, monotonic_ns=now_ns, valid_ms=(self.expires_ns - now_ns) // 1_000_000)

    def get_model_results(self) -> dict[str, ModelResult]:
        """Return each model's result by model name. A single unnamed model has the name ""."""
        return self.labels or {"": ModelResult((key, getattr(self, key)) for key in _MODEL_KEYS)}

    def get_results_by_prefix(self) -> "dict[str, LabelMessage | ModelResult]":
        """Return results by table column prefix: "" for the message, "NAME." for each model."""
        return {"": self, **{f"{name}.": result for name, result in (self.labels or {}).items()}}

    def get_decisions(self) -> list[tuple[Status, str | None]]:
        """Return the status and the label of each model."""
        if not self.labels:
            return [(self.status, self.label)]
        return [(result.status, result.label) for result in self.labels.values()]

    def format_summary(self) -> str:
        """Return one human-readable line with each model's result, and `allowed` if it is set."""
        parts = [
            f"{name}: {result.format_summary()}" if name else result.format_summary()
            for name, result in self.get_model_results().items()
        ]
        if self.allowed is not None and self.status != "no_signal":
            parts.append("allowed" if self.allowed else "not allowed")
        return " | ".join(parts)


@lru_cache(MAX_CAMERAS)
def encode_topic(camera: str | None) -> bytes:
    """Return the ZeroMQ topic of `camera`, or for None the prefix that matches every camera.

    The trailing slash prevents a subscription to `front` from matching `front2`.
    """
    return b"scene/" if camera is None else f"scene/{quote(camera, safe='')}/".encode()
