from pathlib import Path

import pytest

from scenewise_trainer.evaluation.replay import DecisionInterval, summarize_replay


def build_timeline(ground_truths, labels):
    """Each letter is half a second. A space is unlabelled, a dot abstains, and `x` is unknown."""
    return [
        DecisionInterval(index / 2, (index + 1) / 2, name, label.strip(".") or None, name == "x")
        for index, (name, label) in enumerate(zip(ground_truths, labels, strict=True))
        if name != " "
    ]


def summarize_video(ground_truths, labels):
    return summarize_replay({(Path("a.mp4"), None): build_timeline(ground_truths, labels)})


def test_coverage_and_wrong_time():
    replay = summarize_video("aaaaaaaaaa", "ab.bcbaa..")
    assert (replay["seconds"], replay["answered"], replay["wrong_s"]) == (5, 0.7, 2)
    assert replay["wrong_s_per_hour"] == 3600 * 2 / 5
    assert (replay["longest_wrong_s"], replay["videos"][0]["longest_wrong_at_s"]) == (1.5, 1.5)


def test_wrong_run_spans_segments_but_not_unlabelled_time():
    assert summarize_video("aabb", "accb")["longest_wrong_s"] == 1
    assert summarize_video("aa bb", "acccb")["longest_wrong_s"] == 0.5


@pytest.mark.parametrize(
    ("ground_truths", "labels", "switch_count", "missed_count", "longest_delay_s"),
    [
        ("aaaa", "..aa", 0, 0, None),
        ("aabb", "aabb", 1, 0, 0),
        ("aabbbb", "aaa.bb", 1, 0, 1),
        ("aabbcc", "aaaa.c", 2, 1, 0.5),
        ("aabb", "aa..", 1, 1, None),
        ("aa  bb", "aaaaab", 1, 0, 0.5),
        ("aa   bb", "aaaaaab", 0, 0, None),
        ("ab    bb", "aaaaaaab", 1, 1, None),
    ],
)
def test_switch_metrics(ground_truths, labels, switch_count, missed_count, longest_delay_s):
    replay = summarize_video(ground_truths, labels)
    assert (replay["switches"], replay["missed_switches"]) == (switch_count, missed_count)
    assert replay["longest_switch_delay_s"] == longest_delay_s


def test_unknown_class_counts_as_wrong_if_labelled_and_never_for_coverage():
    timeline = build_timeline("aaxxxxbb", "aaaa..bb")
    replay = summarize_replay({(Path("a"), None): timeline, (Path("b"), None): timeline[4:6]})
    assert (replay["seconds"], replay["foreign_s"], replay["wrong_s"]) == (5, 3, 1)
    assert (replay["answered"], replay["missed_switches"]) == (1, 0)
    assert replay["videos"][1]["answered"] is None


def test_videos_are_independent_and_ranked_worst_first():
    timelines = {
        (Path("correct"), None): build_timeline("aaaa", "aaaa"),
        (Path("abstaining"), None): build_timeline("bbbb", "...b"),
        (Path("wrong at end"), None): build_timeline("aaaa", "aaac"),
        (Path("wrong at start"), None): build_timeline("bb", "cb"),
        (Path("unlabelled"), None): [],
    }
    replay = summarize_replay(timelines)
    order = ["wrong at start", "wrong at end", "abstaining", "correct"]
    assert [video["file"] for video in replay["videos"]] == order
    assert (replay["worst"], replay["longest_wrong_s"], replay["switches"]) == (order[0], 0.5, 0)
    assert summarize_replay({(Path("unlabelled"), None): []}) is None
