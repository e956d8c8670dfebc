import math
from itertools import groupby, pairwise

import numpy as np
import pytest

from scenewise.decision.results import Prediction
from scenewise.decision.temporal_filter import DEBOUNCE_S, RESET_AFTER_S, TemporalFilter
from scenewise.decision.thresholds import apply_thresholds

RATES = [0.5, 1, 2, 3, 5, 10, 15, 30, 60, 240]
THRESHOLDS = dict.fromkeys("abc", 0.7)


def predict(best, score=0.98, runner_up=None, novelty=0.5, image_fault=None):
    runner_up = runner_up or ("b" if best == "a" else "a")
    scores = dict.fromkeys("abc", 0.0) | {best: score, runner_up: 1 - score}
    return Prediction(scores, novelty, image_fault)


def predict_steady(best, seconds, rate, **options):
    return [predict(best, **options) for _ in range(max(3, round(seconds * rate)))]


def run_filter(frames, rate, thresholds=THRESHOLDS):
    temporal_filter = TemporalFilter(thresholds)
    return [temporal_filter.update(frame, index / rate) for index, frame in enumerate(frames)]


@pytest.mark.parametrize(
    ("frame", "status", "reason"),
    [
        (predict("a"), "ok", None),
        (predict("a", 0.6), "unknown", "uncertain"),
        (predict("a", novelty=1.01), "unknown", "unfamiliar"),
        (predict("a", novelty=math.nan), "unknown", "unfamiliar"),
        (predict("a", math.nan), "unknown", "uncertain"),
        (predict("a", novelty=5, image_fault="black"), "blind", "black"),
    ],
)
def test_first_frame_gets_the_unfiltered_result(frame, status, reason):
    for result in (apply_thresholds(frame, THRESHOLDS), *run_filter([frame], 30)):
        assert (result.status, result.reason, result.best) == (status, reason, "a")
        assert (result.label, result.confidence) == (("a", 0.98) if not reason else (None, None))


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize(
    ("score", "threshold"), [(0.99, 0.7), (0.75, 0.7), (0.99, 0.9), (0.6, 0.3)]
)
def test_outlier_frame_is_unknown_and_affects_no_other_frame(rate, score, threshold):
    steady_frames = predict_steady("a", 1, rate, score=score)
    frames = [*steady_frames, predict("b", 1), *steady_frames]
    results = run_filter(frames, rate, dict.fromkeys("abc", threshold))
    labels = ["a"] * len(steady_frames)
    assert [result.label or result.reason for result in results] == [*labels, "uncertain", *labels]


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("score", [0.75, 0.99])
def test_scene_cut_ends_the_old_label_at_once_and_delays_the_new_one(rate, score):
    before, after = (predict_steady(name, 1, rate, score=score, runner_up="c") for name in "ab")
    labels = [result.label for result in run_filter(before + after, rate)][len(before) :]
    delay_frames = math.ceil(DEBOUNCE_S * rate)
    assert labels == [None] * delay_frames + ["b"] * (len(after) - delay_frames)


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("fault", [{"image_fault": "white"}, {"novelty": 2}])
def test_unusable_frame_is_never_ok_and_the_label_returns_after_it(rate, fault):
    results = run_filter([*predict_steady("a", 1, rate), predict("a", **fault), predict("a")], rate)
    assert [result.label for result in results[-3:]] == ["a", None, "a"]


@pytest.mark.parametrize("rate", RATES)
def test_label_from_before_an_image_fault_does_not_return(rate):
    after = predict_steady("b", 1, rate)
    frames = (
        predict_steady("a", 1, rate) + predict_steady("a", 1, rate, image_fault="black") + after
    )
    assert {result.label for result in run_filter(frames, rate)[-len(after) :]} <= {None, "b"}


@pytest.mark.parametrize("rate", [2, 30])
@pytest.mark.parametrize("between", [predict("b", 0.55), predict("a", novelty=2)])
def test_outlier_frame_does_not_restore_the_label_of_an_earlier_scene(rate, between):
    frames = [*predict_steady("a", 1, rate), *[between] * rate, predict("a")]
    assert run_filter(frames, rate)[-1].label is None


def test_alternating_classes_get_no_label():
    results = run_filter(predict_steady("a", 1, 30) + [predict(name) for name in "bc" * 15], 30)
    assert [label for label, _ in groupby(result.label for result in results)] == ["a", None]


def test_long_gap_resets_the_history():
    temporal_filter = TemporalFilter(THRESHOLDS)
    temporal_filter.update(predict("a"), 0)
    assert temporal_filter.update(predict("b"), RESET_AFTER_S + 0.1).label == "b"


def test_nan_scores_do_not_affect_later_frames():
    assert run_filter([predict("a"), predict("a", math.nan), predict("a")], 30)[-1].label == "a"


def test_zero_threshold_still_requires_a_usable_frame():
    frames = [predict("a", image_fault="black")] * 2 + [predict("a", math.nan), predict("a", 0.6)]
    results = run_filter(frames, 2, dict.fromkeys("abc", 0.0))
    assert [result.label for result in results] == [None, None, None, "a"]


def generate_stream(rng, frame_count=1000):
    """Yield (seconds, prediction) with random cuts, gaps, faults and noise in the scores."""
    now_s, logits = 0.0, np.zeros(3)
    for _ in range(frame_count):
        if rng.random() < 0.15:
            logits = rng.normal(0, 4, 3)
        odds = np.exp(logits + rng.normal(0, 0.5, 3))
        scores = dict(zip("abc", odds / odds.sum(), strict=True))
        image_fault = "black" if rng.random() < 0.03 else None
        now_s += rng.choice([0, 0.004, 1 / 30, 0.5, 4], p=[0.05, 0.1, 0.6, 0.2, 0.05])
        is_pending = rng.random() < 0.02
        yield now_s, Prediction(scores, rng.uniform(0, 1.05), image_fault, is_pending=is_pending)


@pytest.mark.parametrize("seed", range(5))
def test_history_can_only_withhold_the_label_of_the_current_frame(seed):
    rng = np.random.default_rng(seed)
    thresholds = dict(zip("abc", rng.uniform(0, 0.99, 3), strict=True))
    temporal_filter, withheld_count = TemporalFilter(thresholds), 0
    for now_s, frame in generate_stream(rng):
        result = temporal_filter.update(frame, now_s)
        unfiltered = apply_thresholds(frame, thresholds)
        if result != unfiltered:
            withheld_count += 1
            assert unfiltered.status == "ok"
            assert (result.status, result.reason) == ("unknown", "uncertain")
            assert result.label is result.confidence is None
        elif result.label:
            assert result.confidence == frame.scores[result.label] >= thresholds[result.label]
    assert withheld_count > 0


@pytest.mark.parametrize("seed", range(5))
def test_label_is_withheld_no_longer_than_the_debounce_time(seed):
    temporal_filter, since_s = TemporalFilter(THRESHOLDS), 0.0
    for (_, previous), (now_s, frame) in pairwise(generate_stream(np.random.default_rng(seed))):
        expected = apply_thresholds(frame, THRESHOLDS).label
        if apply_thresholds(previous, THRESHOLDS).label != expected:
            since_s = now_s
        label = temporal_filter.update(frame, now_s).label
        assert label == expected or now_s - since_s < DEBOUNCE_S


@pytest.mark.parametrize(("image_fault", "reason"), [(None, "frozen"), ("black", "black")])
def test_image_fault_takes_precedence_over_a_freeze(image_fault, reason):
    result = TemporalFilter(THRESHOLDS).update(predict("a", image_fault=image_fault), 0, True)
    assert (result.status, result.reason, result.label) == ("blind", reason, None)
