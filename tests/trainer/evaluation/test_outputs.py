"""`train`, `evaluate` and `starter` recognize the files that they may replace by their content."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest

import scenewise
from scenewise.model_format.archive import MODEL_FILE_TYPE
from scenewise_trainer.report import REPORT_FILE_TYPE
from tests.support.evaluation import run_failing

RELEASED_REPORT = """
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:">
<title>scenewise: model 0123abcd on pictures</title>
"""


@pytest.mark.parametrize("name", ["flight.mp4", "notes.model", "index.html"])
@pytest.mark.parametrize(
    "command",
    [
        "starter --out",
        "train absent --out",
        "train absent --out new.model --report",
        "evaluate absent.model absent --report",
    ],
)
def test_unrelated_file_is_rejected_before_reading_inputs(command, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(text := '<!doctype html>\n<html lang="en">\n<title>scenewise</title>')
    assert name in run_failing(*command.split(), name)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


@pytest.mark.parametrize("command", ["train absent --out scenes", "evaluate scenes absent"])
@pytest.mark.parametrize("report", ["missing/report.html", ".", "scenes"])
def test_invalid_report_path_is_rejected_first(command, report, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = run_failing(*command.split(), "--report", report)
    assert re.search(f"(write|report|:) {re.escape(report)}[.: ]", error)
    assert not list(tmp_path.iterdir())


def test_model_and_report_replace_only_their_own_file_type(
    model_path, small_dataset, run_training, tmp_path
):
    old_model_path, report_path = tmp_path / "odd.csv", tmp_path / "odd.model"
    shutil.copyfile(Path(__file__).parents[2] / "models/format1-laws.model", old_model_path)
    report_path.write_text(RELEASED_REPORT)
    assert run_training(small_dataset, output_path=report_path).exit_code == 1
    error = run_failing("evaluate", model_path, small_dataset, "--report", old_model_path)
    assert str(old_model_path) in error
    flags, recipe = ("--copies=0", "--report", report_path), "[blocks.energies]"
    result = run_training(small_dataset, *flags, recipe=recipe, output_path=old_model_path)
    assert result.exit_code == 0
    assert scenewise.load(old_model_path).id in report_path.read_text("utf-8")
    assert REPORT_FILE_TYPE.matches(report_path)


def test_unrelated_archive_is_not_a_model(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "pack.model", "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format_version": 1}))
    assert not MODEL_FILE_TYPE.matches(path)
