"""The accuracy that `train --unlabelled` gains, and how it scales over MPI ranks.

python -m benchmarks.distillation [roads] [route] [ranks]
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import common
from scenewise.media.images.reader import read_image
from scenewise_trainer.datasets.folds import FOLD_COUNT


def report_roads():
    """Print the accuracy of the teacher, the baseline and the student."""
    rows, unlabelled = [], (common.get_data_path("roads-unlabelled"),)
    for method in ("hybrid", "texture"):
        run = common.train_model("roads", method, unlabelled=unlabelled)
        summary, student = run.distillation.summary, common.compute_accuracy(run)
        teacher, baseline = 100 * summary["teacher_accuracy"], 100 * summary["untaught_accuracy"]
        error_ratio = f"{(100 - student) / (100 - baseline):.2f}"
        rows.append([method, *common.format_values([teacher, baseline, student]), error_ratio])
    header = ["Method", "Teacher", "Baseline", "Student", "× the baseline's errors"]
    common.print_table("roads, with roads-unlabelled: 5-fold accuracy, %", header, rows)


def report_route():
    """Hold out each fold's locations. Distill on every second frame of them, and score the rest."""
    run = common.train_model("surface")
    samples, folds = run.samples, run.folds.sample_folds
    labels = [samples.classes[index] for index in samples.labels]
    label_rows = list(map(common.LabelRow, samples.files, labels, samples.group_names))
    outcomes = {"baseline": [], "student": []}
    for fold in range(FOLD_COUNT):
        training_rows = [label_rows[index] for index in np.flatnonzero(folds != fold)]
        held_out = [label_rows[index] for index in np.flatnonzero(folds == fold)]
        route_files = tuple(row.file for row in held_out[::2])
        for name, unlabelled in (("baseline", ()), ("student", route_files)):
            fold_run = common.train_on_rows(training_rows, unlabelled=unlabelled)
            model = common.save_and_load(fold_run, name)
            for row in held_out[1::2]:
                result = model.classify(read_image(row.file).pixels)
                outcomes[name].append((result.best == row.label, result.status == "ok"))
    rows = []
    for name, pairs in outcomes.items():
        is_correct, is_ok = np.transpose(pairs)
        rows.append([name, *map(common.format_rate, (is_correct, is_ok, is_correct[is_ok]))])
    header = ["Model", "Accuracy", "Coverage", "Precision"]
    common.print_table("hybrid with unlabelled frames of the same route, %", header, rows)


def report_ranks():
    """Print the speed-up of two ranks. Two concurrent half-size jobs give this machine's limit."""
    with tempfile.TemporaryDirectory() as directory:
        job = prepare_job(Path(directory, "whole"), slice(None, None, 2))
        halves = [prepare_job(Path(directory, f"half{i}"), slice(2 * i, None, 4)) for i in range(2)]
        one_rank_s, two_ranks_s = time_jobs([job]), time_jobs([["mpirun", "-n", "2", *job]])
        ideal = sum(time_jobs([half]) for half in halves) / time_jobs(halves)
    speedup = one_rank_s / two_ranks_s
    header = ["One rank, s", "Two ranks, s", "Speed-up", "Of two half-jobs", "Efficiency"]
    row = [f"{one_rank_s:.0f}", f"{two_ranks_s:.0f}", f"{speedup:.2f}", f"{ideal:.2f}"]
    title = "Distillation on half of roads and roads-unlabelled, from an empty cache"
    common.print_table(title, header, [[*row, f"{speedup / ideal:.0%}"]])


def prepare_job(directory, subset):
    """Link the slice `subset` of both datasets into `directory`, and return the train command."""
    labelled = common.link_files(common.find_files("roads")[subset], directory / "roads")
    common.link_files(common.find_files("roads-unlabelled")[subset], directory)
    flags = ["--unlabelled", directory / "roads-unlabelled", "--out", directory / "student.model"]
    return ["scenewise", "train", labelled, *flags]


def time_jobs(commands):
    """Return the seconds that `commands` take when run concurrently, from an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        options = {"env": os.environ | {"SCENEWISE_CACHE": cache}, "stderr": subprocess.DEVNULL}
        start_s = time.perf_counter()
        jobs = [subprocess.Popen(argv, stdout=subprocess.PIPE, **options) for argv in commands]
        assert all(b"Distilled on" in job.communicate()[0] for job in jobs)
        return time.perf_counter() - start_s


if __name__ == "__main__":
    common.run_sections(globals())
