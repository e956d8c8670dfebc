"""Renders the results of an evaluation or a cross-validation as HTML."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import PurePath

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from scenewise.common.formatting import format_count, format_percent
from scenewise.diagnostics.claims import format_claim, list_validation_warnings
from scenewise.diagnostics.training_summary import (
    format_distillation_summary,
    format_tuning_summary,
)
from scenewise.imaging.view import View
from scenewise.inference.model import Model
from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.evaluation.results import MAX_ERRORS_PER_GROUP
from scenewise_trainer.evaluation.tasks import create_task
from scenewise_trainer.evaluation.text_report import format_losses, format_warnings
from scenewise_trainer.report import plots
from scenewise_trainer.report.galleries import GALLERY_BY_TASK
from scenewise_trainer.report.texture_patches import find_texture_examples

MAX_PLOTTED_CLASSES = 60  # with more, matrices and plots show those with the lowest F1
MAX_PLOTTED_LINKS = 10
MAX_LISTED_GROUPS = 200
SIGNIFICANCE_LEVEL = 0.05  # of a causal link


def render_page(
    results: JsonObject, model: Model, view: View, predictions: Sequence[SamplePrediction]
) -> str:
    """Return the HTML document for `results`, which `build_results` computed from `predictions`."""
    task, classes = create_task(model), _select_plotted_classes(results["classes"])
    with ThreadPoolExecutor(1) as pool, plots.use_style():  # images decode while plots are drawn
        gallery = pool.submit(GALLERY_BY_TASK[task.name], task, predictions, view)
        textures = pool.submit(find_texture_examples, predictions, model, view)
        bins = results["calibration"]
        calibration_plot = bins and plots.plot_calibration(bins, task.unit)
        causality = results["causality"] and _plot_causality(results["causality"], model, classes)
    if results["cross_validated"]:
        manifest = model.file.manifest
        warnings = [format_claim(manifest), *list_validation_warnings(manifest)]
        training_notes = [*format_tuning_summary(manifest), *format_distillation_summary(manifest)]
    else:
        warnings, training_notes = list(format_warnings(task, results)), []
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = format_percent, format_count, format_time, make_relative
    environment.filters |= {function.__name__: function for function in filters}
    return environment.get_template("page.html").render(
        results=results,
        task=task,
        version=version("scenewise"),
        warnings=warnings,
        training_notes=training_notes,
        losses=list(format_losses(task, results["against"])),
        plotted_classes=classes,
        max_listed_groups=MAX_LISTED_GROUPS,
        max_errors_per_group=MAX_ERRORS_PER_GROUP,
        top_confusions=_find_top_confusions(results["confusion"]),
        gallery=gallery.result(),
        calibration_plot=calibration_plot,
        causality=causality,
        textures=textures.result(),
    )


def format_time(seconds: float) -> str:
    """Return `seconds` as h:mm:ss.s, the form that `start` and `end` take in a label CSV."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


def make_relative(file: str, data_path: str) -> str:
    """Return `file` relative to the data directory or the CSV's, or unchanged if it is outside."""
    path, roots = PurePath(file), (PurePath(data_path), PurePath(data_path).parent)
    return str(next((path.relative_to(root) for root in roots if path.is_relative_to(root)), path))


def _select_plotted_classes(metrics: dict[str, JsonObject]) -> list[str]:
    """Return the MAX_PLOTTED_CLASSES with the lowest F1, in the model's order.

    Classes without samples are the first to be omitted.
    """
    ranks = {name: (not row["images"], row["f1"] or 0) for name, row in metrics.items()}
    selected = set(sorted(ranks, key=ranks.__getitem__)[:MAX_PLOTTED_CLASSES])
    return [name for name in metrics if name in selected]


def _find_top_confusions(matrix: dict[str, dict[str, int]]) -> dict[str, tuple[str, int]]:
    """Return the most frequent wrong prediction and its count, for each class that has errors."""
    return {
        ground_truth: max(errors, key=lambda error: error[1])
        for ground_truth, row in matrix.items()
        if (errors := [(best, count) for best, count in row.items() if best != ground_truth])
    }


def _plot_causality(causality: JsonObject, model: Model, classes: list[str]) -> JsonObject:
    """Return the plots and counts for causality.html, from the `causality` object of `--json`."""
    block, textures = model.extractor.settings.blocks.causality, causality["textures"]
    assert block
    rows = [model.classes.index(name) for name in classes]
    tau, is_selected, p_values = (  # each has shape (classes, scans, links)
        np.array([causality[key][row] for row in rows]).reshape(len(rows), len(block.scans), -1)
        for key in ("tau", "masks", "p_values")
    )
    is_significant = is_selected & (p_values < SIGNIFICANCE_LEVEL)
    sources, targets = np.nonzero(~np.eye(len(textures), dtype=bool))  # by link index
    max_tau = float(tau[is_significant].max(initial=0)) or 1
    graphs = []
    for name, class_tau, selected, significant in zip(
        classes, tau, is_selected, is_significant, strict=True
    ):
        order = np.argsort(-class_tau[significant], kind="stable")[:MAX_PLOTTED_LINKS]
        links = [
            plots.CausalLink(scan, sources[link], targets[link], class_tau[scan, link] / max_tau)
            for scan, link in np.argwhere(significant)[order].tolist()
        ]
        counts = {"selected_count": selected.sum(), "significant_count": significant.sum()}
        graphs.append({"name": name, "plot": plots.plot_causal_graph(textures, links), **counts})
    fitness = causality["fitness"]
    return {
        "tau_plots": {
            scan: plots.plot_tau(tau[:, index], is_selected[:, index], classes, textures, tau.max())
            for index, scan in enumerate(block.scans)
        },
        "graphs": graphs,
        "max_links": MAX_PLOTTED_LINKS,
        "significance_level": SIGNIFICANCE_LEVEL,
        "fitness_plot": fitness and plots.plot_fitness(np.array(fitness)[rows], classes),
        "zero_fitness_count": sum(not curve[-1] for curve in fitness or []),
        "max_named_curves": plots.MAX_NAMED_CURVES,
    }
