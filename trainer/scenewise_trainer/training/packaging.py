"""Assemble the result of training into the parts of a model file."""

from scenewise.common.config_parser import serialize_config
from scenewise.model_format.archive import ModelFile
from scenewise.model_format.manifest import JsonObject, Manifest
from scenewise_trainer.datasets.featureless import fit_featureless
from scenewise_trainer.evaluation.leakage import build_training_record
from scenewise_trainer.recipe import Recipe
from scenewise_trainer.training.pipeline import TrainingRun


def build_model_file(run: TrainingRun, method: str) -> ModelFile:
    """Return the model of the last split of `run`, without the self-test that `write_model` adds.

    `method` is the name to record for its recipe. Call this on the root rank only.
    """
    task, split, calibration = run.task, run.splits[-1], run.validation.calibrations[-1]
    recipe, origins = _serialize_recipe(split.recipe, run.networks.origins)
    manifest = Manifest(
        classes=list(task.classes),
        method=method,
        recipe=recipe,
        view={"rotate": task.view.rotate, "region": task.view.region},
        kinds_tried=list(dict.fromkeys(run.recipe.augment.kind_sequence)),
        seed=task.options.seed,
        thresholds=calibration.resolve_thresholds(task.classes, task.options.thresholds),
        validation=_summarize_validation(run),
        grid=task.build_grid_entry(),
        teaching=run.distillation.summary if run.distillation else None,
        pretrained=origins.get("network"),
        pretrained_large=origins.get("large_network"),
    )
    unlabelled_samples = run.distillation.unlabelled_samples if run.distillation else None
    graphs = {"classifier": task.export_head(run.validation), **run.networks.graphs}
    file = ModelFile(manifest, build_training_record(run.samples, unlabelled_samples), graphs)
    fit_featureless(run.samples, task.options.featureless).save(file)
    calibration.build_evidence(task.classes, split.evidence).save(file)
    for block in split.blocks.values():
        block.save(file)
    return file


def _summarize_validation(run: TrainingRun) -> JsonObject:
    """Return the manifest's `validation` entry: the held-out metrics, and what supports them."""
    group_counts, unscored_classes = {}, []
    for class_index, name in enumerate(run.task.classes):
        shows_class = run.task.find_class_samples(run.samples, class_index)
        group_counts[name] = len(set(run.samples.groups[shows_class]))
        if group_counts[name] < 2 or not run.folds.is_scored[shows_class].any():
            unscored_classes.append(name)
    thresholds = run.validation.calibrations[-1].new_location_thresholds
    return run.task.compute_metrics(run.validation.predictions) | {
        "skipped": len(run.read_errors),
        "class_groups": group_counts,
        "precision": {
            "wanted": run.task.options.precision,
            "reached": thresholds.group_count > 0,
            "groups": thresholds.group_count,
            "lower_bound": thresholds.precision_bound,
        },
        "unscored": unscored_classes,
    }


def _serialize_recipe(
    recipe: Recipe, origins: dict[str, JsonObject]
) -> tuple[JsonObject, dict[str, JsonObject]]:
    """Return the manifest's `recipe` entry, and each network's origin with its `resize` added.

    Keys that only say how a graph was built, or that are unused, are left out of the recipe. An
    older release would reject them.
    """
    table, origins = serialize_config(recipe), dict(origins)
    for name, origin in origins.items():
        network = table["blocks"][name]
        if network.pop("file"):
            network["name"] = origin["source"]
        del network["mean"], network["std"], network["bgr"], network["grid_layers"]
        if resize := network.pop("resize"):
            origins[name] = origin | {"resize": resize}
        if not network["maps"]:
            del network["maps"]
        elif not network["maps"]["is_uint8"]:
            del network["maps"]["is_uint8"]
    if not recipe.blocks.large_network:
        del table["blocks"]["large_network"]
    return table, origins
