"""The frames that `suggest` selects from `surface`, beside as many frames drawn at random."""

import io
import json
import logging
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from benchmarks import common
from scenewise.commands import main as cli
from scenewise.media.images.reader import read_image
from scenewise_trainer.datasets.folds import FOLD_COUNT

FRAME_COUNT, SEED_COUNT = 30, 10


def select_with_suggest(rows, rng):
    """Return the LabelRows that `suggest` selects. Names are shuffled, so only the pixels count."""
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()) as output:
        (frames := Path(directory, "frames")).mkdir()
        for index, prefix in enumerate(rng.permutation(len(rows))):
            (frames / f"{prefix}-{index}.jpg").symlink_to(rows[index].file)
        command = f"suggest {frames} --out {directory}/out --count {FRAME_COUNT} --json"
        assert not cli.main(command.split())
    files = [Path(json.loads(line)["file"]) for line in output.getvalue().splitlines()]
    return [rows[int(file.stem.partition("-")[2])] for file in files]


def select_at_random(rows, rng):
    """Return FRAME_COUNT of `rows`."""
    return [rows[index] for index in rng.choice(len(rows), FRAME_COUNT, replace=False)]


def score_selection(selected, held_out):
    """Train on `selected`. Return the class count, and the accuracy and mean recall in percent.

    A class with too few frames to train on is omitted, so its held-out frames count as errors.
    """
    class_sizes = Counter(row.label for row in selected)
    classes = [label for label, size in class_sizes.most_common() if size >= FOLD_COUNT]
    predictions = classes[:1] * len(held_out)
    if len(classes) > 1:
        run = common.train_on_rows([row for row in selected if row.label in classes])
        model = common.save_and_load(run, "suggested")
        predictions = [model.classify(read_image(row.file).pixels).best for row in held_out]
    ground_truth = np.array([row.label for row in held_out])
    is_correct = ground_truth == predictions
    recalls = [is_correct[ground_truth == label].mean() for label in set(ground_truth)]
    return len(classes), 100 * is_correct.mean(), 100 * np.mean(recalls)


def measure_selector(select, rows, locations, draw_count):
    """Return cells of mean ± standard error: the locations selected, then `score_selection`."""
    scores = []
    for rng in map(np.random.default_rng, range(SEED_COUNT)):
        subset = [row for row in rows if rng.random() < 0.95]  # `suggest` itself is deterministic
        unseen = rng.permutation(locations)[: len(locations) // 3]
        counts = [len({row.group for row in select(subset, rng)}) for _ in range(draw_count)]
        selected = select([row for row in rows if row.group not in unseen], rng)
        held_out = [row for row in rows if row.group in unseen]
        scores.append([np.mean(counts), *score_selection(selected, held_out)])
    means, errors = np.mean(scores, axis=0), np.std(scores, axis=0, ddof=1) / SEED_COUNT**0.5
    return map("{:.1f} ± {:.1f}".format, means, errors)


def main():
    logging.disable(logging.INFO)
    label_rows = common.read_surface_rows()
    locations = sorted({row.group for row in label_rows})
    rows = [
        ["`suggest`", *measure_selector(select_with_suggest, label_rows, locations, 1)],
        ["At random", *measure_selector(select_at_random, label_rows, locations, 100)],
    ]
    header = ["Selected by", f"Locations, of {len(locations)}", "Classes learned"]
    header += ["Accuracy, %", "Mean recall, %"]
    common.print_table(f"{FRAME_COUNT} frames of `surface`", header, rows)


if __name__ == "__main__":
    main()
