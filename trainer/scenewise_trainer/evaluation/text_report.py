"""Formats an evaluation as text.

`results` is the object that `evaluate --json` prints, `comparison` is its `against`, and `overlap`
is a `trained_on` object.
"""

from collections.abc import Iterator

from scenewise.common import formatting
from scenewise.common.formatting import format_count, format_percent, format_table, quote_names
from scenewise.common.sanitization import escape_unprintable
from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.evaluation.comparison import MEDIA, METRICS
from scenewise_trainer.evaluation.tasks import EvaluationTask

MAX_LISTED_GROUPS = 10
_METRIC_DESCRIPTIONS = {
    ("stills", "accuracy"): "accuracy on {unit}s",
    ("stills", "right"): "{unit}s with the correct label",
    ("stills", "wrong"): "{unit}s with a wrong label",
    ("video", "accuracy"): "accuracy on video",
    ("video", "right"): "time with the correct label",
    ("video", "wrong"): "time with a wrong label",
}


def format_evaluation(task: EvaluationTask, results: JsonObject) -> Iterator[str]:
    """Yield the lines that `evaluate` prints without `--json`."""
    yield from format_overlap_warnings(results["trained_on"])
    yield from formatting.format_scores(results, "Accuracy")
    if results["replay"]:
        yield from _format_replay(results["replay"])
    if results["corruptions"]:
        rows: list[tuple[str, ...]] = [("corruption", "accuracy", "coverage", "ok precision")]
        for name, metrics in results["corruptions"].items():
            values = metrics["accuracy"], metrics["answered"], metrics["answered_accuracy"]
            rows.append((name, *map(format_percent, values)))
        yield from format_table(rows)
    yield f"A 640×480 frame takes {results['frame_ms']:.2f} ms on one thread of this machine"
    yield from _format_class_warnings(task, results)
    if results["skipped"]:
        yield f"Could not read {format_count(results['skipped'], 'file')} in full"
    if results["against"]:
        yield from _format_comparison(task, results["against"])


def format_warnings(task: EvaluationTask, results: JsonObject) -> Iterator[str]:
    """Yield a line for each property of the data that affects how to interpret the metrics."""
    yield from format_overlap_warnings(results["trained_on"])
    yield from _format_class_warnings(task, results)
    if results["against"]:
        yield from _format_comparison_warnings(results["against"])


def format_overlap_warnings(overlap: JsonObject) -> Iterator[str]:
    """Yield lines on the training data in a `trained_on` object, and on omitted checks."""
    if not overlap["checked"]:
        yield (
            "Could not check for training data, because this model has no record of it. If it was "
            "trained on any of these files, the metrics are too optimistic. Retrain it to check."
        )
    elif not overlap["complete"]:
        yield (
            "Could not check for `group` names or lossy copies of training images, because this "
            "model's record predates those checks. Retrain it to check."
        )
    if not overlap["example"]:
        return
    files = _describe_overlap(overlap)
    if overlap["included"]:
        yield f"These metrics are too optimistic: they include {files}."
        return
    yield f"Excluded {files}. To score training data too, add --include-trained."
    if overlap["videos"]:
        yield "A video is excluded in full, because its segments are not independent."
    if overlap["related"] and (overlap["pictures"] or overlap["videos"]):
        yield f"Also excluded {format_count(overlap['related'], 'other file')} of the same groups."
    if names := overlap["groups"]:
        yield (
            f"The training data had {format_count(len(names), '`group` name')} of this data, such "
            f"as {quote_names(names[0])}. If that is another location here, rename it in the CSV."
        )


def _format_class_warnings(task: EvaluationTask, results: JsonObject) -> Iterator[str]:
    """Yield lines on the classes that only the model has, or only the data."""
    if unscored_classes := results["unscored"]:
        overlap = results["trained_on"]
        has_exclusions = overlap["example"] and not overlap["included"]
        subject = "The remaining data" if has_exclusions else "The data"
        yield f"{subject} lacks {quote_names(*unscored_classes)}: not scored."
    for name, row in results["foreign"].items():
        similar_name = results["misspelt"].get(name)
        hint = f" Did you mean {quote_names(similar_name)}?" if similar_name else ""
        yield (
            f"The model lacks {quote_names(name)}, so any label given to it is wrong. It abstained "
            f"on {format_percent(row['declined'])} of {format_count(row['images'], task.unit)}, "
            f"which are excluded from the accuracy.{hint}"
        )


def _format_replay(replay: JsonObject) -> Iterator[str]:
    yield f"Replayed {replay['seconds']:.1f} s of {format_count(len(replay['videos']), 'video')}"
    scope = " in the model's classes" if replay["foreign_s"] else ""
    yield f"  Coverage {format_percent(replay['answered'])} of the time{scope}"
    yield (
        f"  Wrong `ok` for {replay['wrong_s_per_hour']:.1f} s per hour; "
        f"the longest run was {replay['longest_wrong_s']:.2f} s"
    )
    if switch_count := replay["switches"]:
        detected_count = switch_count - replay["missed_switches"]
        line = f"  Detected {detected_count} of {format_count(switch_count, 'scene change')}"
        delays = ", after {median_switch_delay_s:.2f} s (median), {longest_switch_delay_s:.2f} s"
        yield f"{line}{delays.format(**replay)} at worst" if detected_count else line
    worst = replay["videos"][0]
    yield (
        f"  Worst: {escape_unprintable(worst['file'])}, wrong for {worst['wrong_s']:.2f} s of "
        f"{worst['seconds']:.1f} s, coverage {format_percent(worst['answered'])}"
    )


def _format_comparison(task: EvaluationTask, comparison: JsonObject) -> Iterator[str]:
    """Yield the lines of a comparison: its warnings, one table per medium, and its losses."""
    yield ""
    yield f"Against model {comparison['model']}, as old → new; + and − mark changes beyond noise"
    yield from _format_comparison_warnings(comparison)
    for medium in MEDIA:
        if comparison[medium]:
            yield from map(str.rstrip, format_table(_build_rows(task, comparison, medium)))
    yield from format_losses(task, comparison) if comparison["losses"] else ["No loss beyond noise"]


def _format_comparison_warnings(comparison: JsonObject) -> Iterator[str]:
    """Yield a line for each difference in classes or training data that affects the comparison."""
    if added := comparison["added"]:
        yield f"Only the new model has {quote_names(*added)}, so the old one cannot predict it."
    if dropped := comparison["dropped"]:
        yield f"Only the old model has {quote_names(*dropped)}, so the new one cannot predict it."
    overlap = comparison["trained_on"]
    if not overlap["checked"]:
        yield (
            "The old model has no record of its training data. If it was trained on any of these "
            "files, the comparison is biased in its favour."
        )
    elif overlap["example"]:
        files, is_included = _describe_overlap(overlap, "the old model"), overlap["included"]
        effect = "is biased in its favour" if is_included else "excludes both models' training data"
        yield f"The data has {files}. The comparison {effect}."


def _describe_overlap(overlap: JsonObject, model_name: str = "the model") -> str:
    """Return a noun phrase for the files in a `trained_on` object that has an `example`."""
    counts = {"image": overlap["pictures"], "video": overlap["videos"]}
    example = f"such as {quote_names(overlap['example'])}"
    if files := " and ".join(format_count(count, noun) for noun, count in counts.items() if count):
        return f"{files} that {model_name} was trained on (or near-duplicates), {example}"
    files = format_count(overlap["related"], "file")
    return f"{files} with a `group` that {model_name} was trained on, {example}"


def format_losses(task: EvaluationTask, comparison: JsonObject | None) -> Iterator[str]:
    """Yield a line for each significant loss. An overall loss hides the same loss in a class."""
    losses = comparison["losses"] if comparison else []
    overall_losses = {(loss["on"], loss["figure"]) for loss in losses if loss["class"] is None}
    for loss in losses:
        if loss["class"] is not None and (loss["on"], loss["figure"]) in overall_losses:
            continue
        scope = "" if loss["class"] is None else f" in {quote_names(loss['class'])}"
        metric = _METRIC_DESCRIPTIONS[loss["on"], loss["figure"]].format(unit=task.still_unit)
        old_value, new_value = format_percent(loss["old"]), format_percent(loss["new"])
        yield f"Loss beyond noise{scope}: {metric} went from {old_value} to {new_value}"


def _build_rows(task: EvaluationTask, comparison: JsonObject, medium: str) -> list[tuple[str, ...]]:
    """Return the table for `medium`: a header, the total, each class and the changed groups."""
    overall = comparison[medium]
    if medium == "stills":
        size = format_count(overall[f"{task.unit}s"], task.still_unit)
        title = f"{size} in {format_count(overall['groups'], 'group')}"
    else:
        title = f"{overall['seconds']:.1f} s of {format_count(overall['groups'], 'recording')}"
    rows = [(title, "accuracy", "correct label", "wrong label"), _format_row("all", overall)]
    classes = comparison["classes"].items()
    rows += [_format_row(f"  {name}", row[medium]) for name, row in classes if row[medium]]
    groups = [row for row in comparison["groups"] if row["file"] and _has_changed(row[medium])]
    if groups:
        listed = groups[:MAX_LISTED_GROUPS]
        order = "worst first" if listed == groups else f"the worst {len(listed)}"
        rows.append((f"{len(groups)} changed, {order}", "", "", ""))
        rows += [_format_row(f"  {row['name'] or row['file']}", row[medium]) for row in listed]
    return rows


def _has_changed(metrics: JsonObject | None) -> bool:
    """Return whether any metric of a comparison differs between the old and the new model."""
    changes = [metrics[metric] for metric in METRICS] if metrics else []
    return any(change and change["old"] != change["new"] for change in changes)


def _format_row(name: str, metrics: JsonObject) -> tuple[str, ...]:
    return escape_unprintable(name), *(_format_change(metrics[metric]) for metric in METRICS)


def _format_change(change: JsonObject | None) -> str:
    """Return "old → new", followed by + for a significant gain or − for a significant loss."""
    if not change:
        return "-  "
    marker = {"gain": "+", "loss": "−"}.get(change.get("change", ""), " ")
    return f"{format_percent(change['old'])} → {format_percent(change['new']):>6} {marker}"
