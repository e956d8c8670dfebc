"""`evaluate --against`: the gains and losses of a model against a baseline on the same samples."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scenewise.decision.results import Result
from scenewise.inference.model import Model
from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.evaluation.groups import UNGROUPED, identify_groups
from scenewise_trainer.evaluation.metrics import compute_permutation_p_value
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.evaluation.scoring import ScoringResult
from scenewise_trainer.evaluation.tasks import EvaluationTask

MEDIA, METRICS = ("stills", "video"), ("accuracy", "right", "wrong")
SIGNIFICANCE_LEVEL = 0.01  # of each metric's test; the tests of single classes divide it among them
# By medium and metric: the smallest change that counts, and the gross change. A gross change needs
# no significance test, which a few groups could never pass. The limits on `right` are wide, because
# the training seed alone moves the thresholds and thus the coverage.
_CHANGE_LIMITS = {
    ("stills", "accuracy"): (0.01, 1 / 3),
    ("stills", "right"): (0.1, 2 / 3),
    ("stills", "wrong"): (0.005, 1 / 3),
    ("video", "accuracy"): (0.01, 1 / 3),
    ("video", "right"): (0.1, 2 / 3),
    ("video", "wrong"): (0.001, 0.02),
}
_MIN_GROSS_ERROR_S = 0.5  # the counterpart of `min_gross_error_count` for metrics of time
# Wrong labels are too rare to change in many groups, so their counts are tested too, at this
# multiple of the significance level. At 0.05, the smallest rises that pass are 0 to 5 and 1 to 7.
_WRONG_COUNT_LEVEL_FACTOR = 5
_OLD, _NEW = 0, 1  # indices along the model axis


class _Key(NamedTuple):
    medium: str
    metric: str
    ground_truth: str
    group: int


# A metric is hits / total, in images, cells or seconds. Its increments are (key, hits, total).
_Increments = Iterator[tuple[_Key, float, float]]
_Table = dict[_Key, NDArray]  # each value is [[old hits, old total], [new hits, new total]]


def compare_models(
    task: EvaluationTask, new_scores: ScoringResult, old_model: Model, old_scores: ScoringResult
) -> JsonObject | None:
    """Return the `against` object of `--json`, or None if no sample was scored by both models.

    `task` holds the new model. Both models are counted against the ground truth and the groups of
    `new_scores`.
    """
    old_results = {_get_location(sample): sample.result for sample in old_scores.predictions}
    samples = [sample for sample in new_scores.predictions if _get_location(sample) in old_results]
    groups = {_get_location(sample): sample.group for sample in samples}
    new_names = {name.casefold(): name for name in task.model.classes}
    old_names = {name.casefold(): name for name in old_model.classes}
    spellings = old_names | new_names
    table: _Table = defaultdict(lambda: np.zeros((2, 2)))

    def accumulate(model_index: int, increments: _Increments) -> None:
        for key, hits, total in increments:
            name = spellings.get(key.ground_truth.casefold())
            # On a class that both models lack, neither can be correct, but either can be wrong.
            if name or key.metric == "wrong":
                key = key._replace(ground_truth=name or key.ground_truth)
                table[key][model_index] += hits, total

    for sample in samples:
        accumulate(_OLD, _count_sample(task, sample, old_results[_get_location(sample)]))
        accumulate(_NEW, _count_sample(task, sample, sample.result))
    accumulate(_OLD, _count_time(old_scores, groups))
    accumulate(_NEW, _count_time(new_scores, groups))
    if not table:
        return None
    assert old_scores.overlap
    return {
        "model": old_model.id,
        "method": old_model.file.manifest.method,
        "trained_on": old_scores.overlap.summarize(),
        "added": [name for key, name in new_names.items() if key not in old_names],
        "dropped": [name for key, name in old_names.items() if key not in new_names],
        **_summarize_changes(task, table, samples),
    }


def _get_location(sample: SamplePrediction) -> tuple:
    """Return the key that identifies an image or a video frame in the results of both models."""
    return sample.file, sample.topic, sample.seconds


def _count_sample(task: EvaluationTask, sample: SamplePrediction, result: Result) -> _Increments:
    """Yield the increments for either model's `result`, against the ground truth of `sample`."""
    medium = "stills" if sample.seconds is None else "video"
    for (ground_truth, best, label), count in task.count_confusions(sample, result).items():
        is_hit = {"accuracy": _is_same_class(best, ground_truth)}
        if medium == "stills":  # the labels of a video count by their duration instead
            is_correct = _is_same_class(label, ground_truth)
            is_hit |= {"right": is_correct, "wrong": label is not None and not is_correct}
        for metric in is_hit:
            yield _Key(medium, metric, ground_truth, sample.group), is_hit[metric] * count, count


def _is_same_class(name: str | None, ground_truth: str) -> bool:
    return name is not None and name.casefold() == ground_truth.casefold()


def _count_time(scores: ScoringResult, group_by_location: dict[tuple, int]) -> _Increments:
    """Yield the increments, in seconds, of the correct and the wrong labels in the replays."""
    for video, intervals in scores.decision_intervals.items():
        group = None
        for interval in intervals:
            # One that starts between frames, or at a corrupted frame, keeps the previous group.
            group = group_by_location.get((*video, interval.start_s), group)
            if group is not None:
                for metric, is_hit in ("right", interval.is_correct), ("wrong", interval.is_wrong):
                    key = _Key("video", metric, interval.ground_truth, group)
                    yield key, is_hit * interval.duration_s, interval.duration_s


def _summarize_changes(
    task: EvaluationTask, table: _Table, samples: Sequence[SamplePrediction]
) -> JsonObject:
    """Return the metrics overall, by class and by group, and the list of significant losses."""
    overall = _compute_metrics(task, table, SIGNIFICANCE_LEVEL)
    class_tables = _split_table(table, lambda key: key.ground_truth)
    classes = {
        name: _compute_metrics(task, class_tables[name], SIGNIFICANCE_LEVEL / len(class_tables))
        for name in sorted(class_tables)
    }
    identities = identify_groups(samples)
    group_tables = _split_table(table, lambda key: key.group if key.group in identities else None)
    groups = [
        identities.get(group, UNGROUPED) | _compute_metrics(task, group_table, None)
        for group, group_table in group_tables.items()
    ]
    groups.sort(key=_rank_group)
    losses = [
        {"class": name, "on": medium, "figure": metric, "old": change["old"], "new": change["new"]}
        for name, metrics in [(None, overall), *classes.items()]
        for medium, metric, change in _list_changes(metrics)
        if change["change"] == "loss"
    ]
    return overall | {"classes": classes, "groups": groups, "losses": losses}


def _split_table(table: _Table, get_part: Callable[[_Key], Hashable]) -> dict[Any, _Table]:
    """Return the rows of `table`, grouped by `get_part(key)`."""
    parts: dict[Hashable, _Table] = defaultdict(dict)
    for key, sums in table.items():
        parts[get_part(key)][key] = sums
    return parts


def _compute_metrics(task: EvaluationTask, table: _Table, significance: float | None) -> JsonObject:
    """Return `result[medium][metric]`, with the `old` and the `new` value. A missing one is None.

    With a `significance` level, each also has the `change` from `_classify_change`.
    """
    by_medium: JsonObject = dict.fromkeys(MEDIA)
    for (medium, metric), part in _split_table(table, lambda key: (key.medium, key.metric)).items():
        group_tables = _split_table(part, lambda key: key.group).values()
        sums = np.array([sum(group_table.values()) for group_table in group_tables])
        hits, totals = sums.sum(axis=0).T
        old_value, new_value = (hits / totals).tolist()
        metrics: JsonObject = by_medium[medium] or dict.fromkeys(METRICS)
        by_medium[medium] = metrics
        metrics[metric] = {"old": old_value, "new": new_value}
        if significance:
            metrics[metric]["change"] = _classify_change(task, medium, metric, sums, significance)
        if metric == "wrong":  # the only metric to which every sample contributes
            total = totals[_NEW].item()
            metrics |= {f"{task.unit}s": int(total)} if medium == "stills" else {"seconds": total}
            metrics["groups"] = len(sums)
    return by_medium


def _classify_change(
    task: EvaluationTask, medium: str, metric: str, sums: NDArray, significance: float
) -> str | None:
    """Return "loss", "gain", or None if the change is within noise.

    `sums` has shape (groups, 2, 2): each group's hits and total, for the old and the new model.
    """
    hits, totals = sums[..., 0], sums[..., 1]
    errors = hits if metric == "wrong" else totals - hits
    group_rates, overall_rates = errors / totals, errors.sum(axis=0) / totals.sum(axis=0)
    is_time = medium == "video" and metric != "accuracy"
    # Groups of images weigh equally, so that a burst does not count once per image.
    rates = overall_rates if is_time else group_rates.mean(axis=0)
    min_change, gross_change = _CHANGE_LIMITS[medium, metric]
    min_gross_errors = _MIN_GROSS_ERROR_S if is_time else task.min_gross_error_count
    for verdict, worse, better in ("loss", _NEW, _OLD), ("gain", _OLD, _NEW):
        if overall_rates[worse] - overall_rates[better] < min_change:
            continue
        is_gross = (
            rates[worse] >= max(rates[better] + gross_change, 2 * rates[better])
            and (errors[:, worse] - errors[:, better]).sum() >= min_gross_errors
        )
        differences = group_rates[:, worse] - group_rates[:, better]
        if is_gross or compute_permutation_p_value(differences) <= significance:
            return verdict
        if (medium, metric) == ("stills", "wrong") and _has_doubled(
            int(errors[:, better].sum()), int(errors[:, worse].sum()), significance
        ):
            return verdict
    return None


def _has_doubled(low_count: int, high_count: int, significance: float) -> bool:
    """Whether `high_count` is at least twice `low_count`, and significantly higher by a sign test.

    The test ignores groups, so the factor of two guards against correlated images or cells.
    """
    p_value = compute_permutation_p_value(np.repeat([1.0, -1.0], [high_count, low_count]))
    return high_count >= 2 * low_count and p_value <= _WRONG_COUNT_LEVEL_FACTOR * significance


def _list_changes(by_medium: JsonObject) -> list[tuple[str, str, JsonObject]]:
    """Return (medium, metric, change) for each metric in a result of `_compute_metrics`."""
    return [
        (medium, metric, by_medium[medium][metric])
        for medium in MEDIA
        for metric in METRICS
        if by_medium[medium] and by_medium[medium][metric]
    ]


def _rank_group(row: JsonObject) -> tuple:
    """Return a sort key that puts the worst group first, and the ungrouped images last.

    Groups rank by the rise in wrong labels, then by the fall in correct labels, then in accuracy.
    """
    rises: dict[str, float] = defaultdict(float)
    for _, metric, change in _list_changes(row):
        rises[metric] += change["new"] - change["old"]
    return row["file"] is None, -rises["wrong"], rises["right"], rises["accuracy"], row["file"]
