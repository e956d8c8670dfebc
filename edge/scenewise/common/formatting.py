"""Formats numbers, names, tables and a model's scores for the terminal."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from scenewise.common.sanitization import escape_unprintable


def format_percent(fraction: float | None) -> str:
    """Return 0.123 as "12.3%", and None as "-"."""
    return "-" if fraction is None else f"{fraction:.1%}"


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, such as "1,200 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quote_names(*names: str) -> str:
    """Return `names` in single quotes, separated by commas.

    Unlike `repr`, it does not escape quotes and backslashes inside a name.
    """
    return ", ".join(f"'{escape_unprintable(name)}'" for name in names)


def format_scores(scores: dict[str, Any], title: str) -> Iterator[str]:
    """Yield the lines of a summary of `scores`, the metrics of a validation or an evaluation.

    `title` precedes the accuracy on the first line. Yields nothing if no sample was scored.
    """
    if not scores.get("cells", scores["images"]):
        return
    low, high = map(format_percent, scores["accuracy_interval"])
    recording_count, is_grid = scores["recordings"], "cells" in scores
    recordings = f" over {format_count(recording_count, 'recording')}" if recording_count else ""
    cells = f"{scores['cells']:,} cells of " if is_grid else ""
    yield (
        f"{title} {format_percent(scores['accuracy'])} on {cells}{scores['images']} images "
        f"(95% interval{recordings}: {low} to {high})"
    )
    if is_grid:
        yield f"Mean IoU {format_percent(scores['mean_iou'])}"
    coverage, accuracy = map(format_percent, (scores["answered"], scores["answered_accuracy"]))
    yield f"Coverage {coverage}" + (f", with accuracy {accuracy}" if accuracy != "-" else "")
    if abstentions := scores.get("declined"):
        counts = (f"{count:,} {reason}" for reason, count in abstentions.items())
        yield f"Abstained on images: {', '.join(counts)}"
    yield f"Calibration error {scores['calibration_error']:.3f}, log loss {scores['log_loss']:.3f}"
    yield from _format_class_table(scores["classes"], is_grid)


def _format_class_table(classes: dict[str, dict[str, Any]], is_grid: bool) -> Iterator[str]:
    """Yield a table with one row of metrics for each class that has samples or `ok` labels.

    The manifests of older models lack `ok_count` and `ok_precision`, and get no such columns.
    """
    unit, overlap_metric = ("cells", "IoU") if is_grid else ("images", "F1")
    keys = ("precision", "recall", overlap_metric.lower(), "answered")
    header = ["class", unit, "precision", "recall", overlap_metric, "coverage"]
    if has_ok_counts := all("ok_count" in metrics for metrics in classes.values()):
        header += ["ok labels", "ok precision"]
    rows = [header]
    for name, metrics in classes.items():
        if metrics["images"] or metrics.get("ok_count"):
            row = [escape_unprintable(name), str(metrics["images"])]
            row += [format_percent(metrics[key]) for key in keys]
            if has_ok_counts:
                row += [str(metrics["ok_count"]), format_percent(metrics["ok_precision"])]
            rows.append(row)
    return format_table(rows)


def format_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield an indented line for each row. Only the first column is left-aligned."""
    name_width, *widths = (max(map(_measure_width, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        padded_cells = (cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
        yield "  ".join(["", name + " " * (name_width - _measure_width(name)), *padded_cells])


def _measure_width(text: str) -> int:
    """Return the width of `text` in terminal columns. East Asian wide characters take two."""
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
