"""Reports the contents of a model file without running the model or its self-test."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from scenewise.common.model_names import compute_default_code
from scenewise.common.sanitization import escape_unprintable
from scenewise.diagnostics.training_summary import format_training_summary
from scenewise.model_format.archive import ModelFile, build_corruption_error
from scenewise.model_format.manifest import CausalityEntry, JsonObject

_REPORTED_ARRAYS = ("tau", "masks", "p_values", "dictionary")
_LISTED_LINK_COUNT = 3  # per class


def read_model_details(path: str | Path) -> JsonObject:
    """Return the model's id, its manifest and its causality arrays, which are None if absent."""
    file = ModelFile.read(path)
    arrays = {
        key: file.arrays[key].tolist() if key in file.arrays else None for key in _REPORTED_ARRAYS
    }
    return {"model": file.id, **file.manifest.to_json(), **arrays}


def read_model_summary(path: str | Path) -> str:
    """Return the model's recipe, classes and training results as printable lines of text."""
    file = ModelFile.read(path)
    try:
        return "\n".join(map(escape_unprintable, _format_summary(file)))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise build_corruption_error(path, error) from None


def _format_summary(file: ModelFile) -> Iterator[str]:
    manifest, recipe = file.manifest, file.manifest.recipe
    blocks = [name for name, block in recipe["blocks"].items() if block]
    yield f"Model {file.id}, format {manifest.format_version}, method {manifest.method}"
    yield (
        f"Recipe: {' + '.join(blocks)} at {recipe['side']} pixels; selector "
        f"{recipe['selector']['kind']}; classifier {recipe['classifier']['kind']}"
    )
    yield "View: rotate {rotate}, region {region}".format(**manifest.view)
    if grid := manifest.grid:
        legend = ", ".join(f"{value} is {label}" for value, label in grid["legend"].items())
        yield f"Grid: {grid['columns']} columns by {grid['rows']} rows. In masks, {legend}"
    thresholds = ", ".join(f"{name} {value:g}" for name, value in manifest.thresholds.items())
    yield f"Classes and their thresholds: {thresholds}"
    codes = ", ".join(f"{name} {compute_default_code(name)}" for name in manifest.classes)
    yield f"Default MAVLink class codes: {codes}"
    if manifest.featureless:
        yield f"Featureless: {', '.join(manifest.featureless)}"
    yield from format_training_summary(manifest)
    if manifest.causality:
        yield from _format_causality(file, manifest.causality)
    for pretrained in filter(None, [manifest.pretrained, manifest.pretrained_large]):
        yield "Pretrained weights: {source} ({licence})".format(**pretrained)
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    yield f"Written with {versions}"


def _format_causality(file: ModelFile, causality: CausalityEntry) -> Iterator[str]:
    """Yield the texture dictionary, and each class's strongest links that its mask selects."""
    link_names = causality["columns"]
    yield f"Dictionary: {', '.join(causality['textures'])}; lag {causality['lag']}"
    yield f"τ has {len(link_names)} links. The strongest that each class keeps:"
    rows = zip(file.manifest.classes, file.arrays["tau"], file.arrays["masks"], strict=True)
    for class_name, strengths, mask in rows:
        strongest = [index for index in np.argsort(-strengths) if mask[index]][:_LISTED_LINK_COUNT]
        links = ", ".join(f"{link_names[index]} {strengths[index]:.3f}" for index in strongest)
        yield f"  {class_name} ({mask.sum()} kept): {links}"
