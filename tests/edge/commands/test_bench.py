import json

import pytest

from scenewise.imaging.frame import CHANNEL_COUNTS, Frame
from tests.support.cli import run_cli

QUICK_FLAGS = ("--size=64x48", "--seconds=0")


@pytest.mark.parametrize("format", [*CHANNEL_COUNTS, "jpeg"])
def test_json_reports_each_stage_for_every_format(format, model_path, model):
    result = run_cli("bench", model_path, "--format", format, "--json", *QUICK_FLAGS)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["model"], report["size"]) == (0, model.id, [64, 48])
    assert 0 < report["median_ms"] <= report["p99_ms"]
    assert {"shrink", "features: causality", "classifier", "decision"} < report["stages"].keys()
    assert ("decode" in report["stages"]) == (format == "jpeg")


def test_table_has_model_id_and_stage_rows(model_path, model):
    title, _, *rows = run_cli("bench", model_path, *QUICK_FLAGS).stdout.splitlines()
    assert model.id in title and "64×48" in title
    assert {"classifier", "decision"} < {row.split()[0] for row in rows}


def test_instrumented_stages_match_model_prediction(model, scenes):
    outputs = {}

    def record_output(stage, function):
        def run_stage(*arguments):
            outputs[stage] = function(*arguments)
            return outputs[stage]

        return run_stage

    frame = Frame(scenes["coast"])
    model.instrument(record_output).predict(frame)
    expected = model.predict(frame)
    assert outputs["classifier"].tolist() == [*expected.scores.values(), expected.novelty]


def test_odd_size_is_rejected_for_planar_format(model_path):
    result = run_cli("bench", model_path, "--format=i420", "--size=63x47")
    assert result.exit_code == 1 and "i420" in result.stderr and "even" in result.stderr
