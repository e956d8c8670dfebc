"""`scenewise.load`, and sets of named models that run on the same frames."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.execution_provider import Provider
from scenewise.common import model_names
from scenewise.decision.results import Result, Results
from scenewise.decision.thresholds import apply_thresholds
from scenewise.errors import ScenewiseError, format_suggestion
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import Region
from scenewise.inference.context import create_contexts, sort_for_execution
from scenewise.inference.model import Model, load_model, override_thresholds


@dataclass(slots=True)
class MultiModelResult(Result):
    """The first model's result, with every model's result in `labels` by name."""

    labels: Results = field(default_factory=dict)


class ModelSet(Mapping[str, Model]):
    """Models by name, which compute shared features once. Safe to call from several threads."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models, self._in_execution_order = dict(models), sort_for_execution(models)

    def __getitem__(self, name: str) -> Model:
        return self._models[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    def classify(self, frame: NDArray[np.uint8], format: str | None = None) -> MultiModelResult:
        """Return every model's result for one image. The arguments are as in `Model.classify`."""
        results = self.classify_frame(Frame(frame, format))
        first = next(iter(results.values()))
        return MultiModelResult(*(getattr(first, key) for key in Result.__slots__), results)  # type: ignore[call-arg]

    def classify_frame(
        self, frame: Frame, rotate: int | None = None, region: Region | None = None
    ) -> Results:
        """Return each model's result by name. `rotate` and `region` override the models' views."""
        models = self._in_execution_order
        views = {name: model.view.with_overrides(rotate, region) for name, model in models.items()}
        contexts = create_contexts(frame, models, views)
        results = {
            name: apply_thresholds(model.predict_context(contexts[name]), model.thresholds)
            for name, model in models.items()
        }
        return {name: results[name] for name in self._models}


@overload
def load(
    path: str | Path,
    *,
    thresholds: Mapping[str, float] | None = ...,
    provider: str | Provider | None = ...,
) -> Model: ...
@overload
def load(
    path: Mapping[str, str | Path],
    *,
    thresholds: Mapping[str, Any] | None = ...,
    provider: str | Provider | None = ...,
) -> ModelSet: ...
def load(
    path: str | Path | Mapping[str, str | Path],
    *,
    thresholds: Mapping[str, Any] | None = None,
    provider: str | Provider | None = None,
) -> Model | ModelSet:
    """Return the model at `path`, or a set of models if `path` maps names to paths.

    Each model must pass its self-test, which proves that this machine computes what the trainer
    did. `thresholds` overrides the confidence that the named classes need to be `ok`; with several
    models, write MODEL.CLASS. `provider` names the execution provider that runs the networks.
    """
    if not isinstance(path, Mapping):
        model = load_model(path, provider)
        model.thresholds = override_thresholds(model.thresholds, thresholds or {})
        return model
    paths = model_names.validate_model_paths(path.items())
    models = {name: load_model(model_path, provider) for name, model_path in paths.items()}
    _deduplicate_graphs(models)
    overrides = model_names.flatten_class_table(thresholds or {})
    if "" not in models:
        overrides = {_qualify_class_name(key, models): value for key, value in overrides.items()}
    for name, model in models.items():
        model_overrides = model_names.select_model_entries(overrides, name, models)
        model.thresholds = override_thresholds(model.thresholds, model_overrides)
    return ModelSet(models)


def _deduplicate_graphs(models: Mapping[str, Model]) -> None:
    """Keep one copy in memory of each serialized network that several model files contain."""
    unique: dict[bytes, bytes] = {}
    for model in models.values():
        graphs = model.file.graphs
        graphs |= {name: unique.setdefault(graph, graph) for name, graph in graphs.items()}


def _qualify_class_name(raw_name: str, models: Mapping[str, Model]) -> str:
    """Return `raw_name` as MODEL.CLASS. The model may be omitted if only one has the class."""
    name = model_names.normalize_name(raw_name)
    choices = [f"{key}.{label}" for key, model in models.items() for label in model.classes]
    if name in choices:
        return name
    matches = [choice for choice in choices if choice.partition(".")[2] == name]
    if not matches:
        raise ScenewiseError(
            f"No class {name!r} to set a threshold for. {format_suggestion(name, choices)}"
        )
    if len(matches) > 1:
        raise ScenewiseError(
            f"Several models have the class {name!r}. Set the threshold of {' or '.join(matches)}."
        )
    return matches[0]
