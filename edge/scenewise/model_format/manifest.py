"""The schema of a model file's manifest.json. docs/model-file.md describes each key."""

from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from scenewise.imaging.view import Region

FORMAT_VERSION = 4  # the format that is written; every older format is read too

JsonObject = dict[str, Any]

# Every format has these keys, even where the value is null.
_REQUIRED_KEYS = """
    format_version classes method recipe view seed thresholds validation causality pretrained
    versions
""".split()


class ViewEntry(TypedDict):
    rotate: int  # degrees clockwise
    region: Region


class CausalityEntry(TypedDict):
    textures: list[str]
    lag: int
    columns: list[str]  # a name for each column of τ


class GridEntry(TypedDict):
    columns: int
    rows: int
    legend: dict[str, str]  # from mask value to label


class ExemplarsEntry(TypedDict):
    stride: int
    radius: float
    ratio: float


class EvidenceEntry(TypedDict):
    """Each list has one item per class."""

    fault_limits: list[list[float]]
    thresholds: list[float]
    generalizes: list[bool]


@dataclass(kw_only=True)
class Manifest:
    """A model's metadata. A field is None if the model, or its format, lacks that section."""

    format_version: int = FORMAT_VERSION
    classes: list[str]
    method: str
    recipe: JsonObject
    view: ViewEntry
    kinds_tried: list[str] | None = None  # the kinds of augmentation that tuning chose from
    seed: int
    thresholds: dict[str, float]
    validation: JsonObject  # cross-validated metrics, keyed as in `evaluate --json`
    causality: CausalityEntry | None = None
    grid: GridEntry | None = None
    teaching: JsonObject | None = None  # the outcome of distillation
    featureless: list[str] | None = None
    exemplars: ExemplarsEntry | None = None
    evidence: EvidenceEntry | None = None
    pretrained: JsonObject | None = None  # the origin of the network's weights
    pretrained_large: JsonObject | None = None
    versions: dict[str, str] = field(default_factory=dict)
    unknown_keys: JsonObject = field(default_factory=dict)  # written by a later release

    @classmethod
    def from_json(cls, values: JsonObject) -> "Manifest":
        """Return the manifest of a parsed manifest.json. Raise KeyError for a missing key."""
        known = {key: values[key] for key in _REQUIRED_KEYS}
        known |= {key: values.get(key) for key in _KEYS if key not in known}
        return cls(**known, unknown_keys={key: values[key] for key in values if key not in known})

    def to_json(self) -> JsonObject:
        """Return the content of manifest.json, without the optional keys that are None."""
        values = {key: getattr(self, key) for key in _KEYS}
        present = (key for key in _KEYS if key in _REQUIRED_KEYS or values[key] is not None)
        return {key: values[key] for key in present} | self.unknown_keys


_KEYS = [item.name for item in fields(Manifest) if item.name != "unknown_keys"]
