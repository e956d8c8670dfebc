"""Each paper's protocol on the most similar data, beside `hybrid`: the tables of docs/papers.md.

python -m benchmarks.reproduce [scenery] [search] [leaves] [butterflies]
"""

import tempfile
from functools import partial
from itertools import product

import cv2
import numpy as np

from benchmarks import common, granger_search
from benchmarks.common import compute_accuracy, format_values, print_table, train_model
from scenewise.media.images.reader import read_image
from scenewise_trainer.augmentation import corruptions
from scenewise_trainer.fitting.genetic import build_fitness_function, evolve_mask

GA_RUN_COUNT = 50
LEAF_DRAW_COUNT = 20
LEAVES_PER_SPECIES = 7  # for training, and as many again for the test
NOISE_LEVELS = (0.01, 0.03, 0.1)
GRANGER_VARIANTS = {
    "`granger`": {},
    "`granger`, weakest 25% dropped": {"selector": {"kind": "threshold"}},
    "`granger`, no selection": {"selector": {"kind": "none"}},
    "`granger`, cubic SVM for nearest τ": {"classifier": {"kind": "svm", "degree": 3, "cost": 1}},
}


def generate_corruptions():
    """Yield the name of each of the scenery paper's corruptions, and its (pixels, rng) function."""
    add_noise, add_speckle = corruptions.add_gaussian_noise, corruptions.add_salt_and_pepper
    rotate = partial(corruptions.warp_affine, border=cv2.BORDER_CONSTANT)
    for level in NOISE_LEVELS:
        yield f"Gaussian noise, {level:.0%}", lambda p, rng, x=level: add_noise(p, 255 * x, rng)
    for level in NOISE_LEVELS:
        yield f"Salt and pepper, {level:.0%}", lambda p, rng, x=level: add_speckle(p, x, rng)
    for degrees in range(0, 181, 45):
        yield f"Rotated {degrees}°", lambda pixels, _, degrees=degrees: rotate(pixels, degrees)


def score_files(run, files, split_indices=None, corrupt=lambda pixels, rng: pixels):
    """Return the accuracy in percent on `files`, each of which is in its class's directory.

    `split_indices` gives the split that classifies each file. The default is the final model.
    """
    classify, rng, is_correct = common.create_split_classifier(run), np.random.default_rng(0), []
    for index, file in enumerate(files):
        split_index = -1 if split_indices is None else split_indices[index]
        label = classify(split_index, corrupt(read_image(file).pixels, rng))
        is_correct.append(run.samples.classes[label] == file.parent.name)
    return 100 * np.mean(is_correct)


def compare_with_exhaustive_search(run):
    """Return cells: the GA runs, the fraction that reach the optimum, the mean and worst gaps."""
    causality, selector, gaps = run.splits[-1].blocks["causality"], run.recipe.selector, []
    link_count = causality.tau.shape[1]
    all_masks = np.array(list(product([False, True], repeat=link_count)))[1:]
    for label, queries in enumerate(causality.query_links):
        fitness = build_fitness_function(causality.tau, label, queries)
        optimum = fitness(all_masks).max()
        for rng in map(np.random.default_rng, range(GA_RUN_COUNT)):
            _, curve = evolve_mask(
                fitness, link_count, selector.population, selector.generations, rng
            )
            gaps.append(100 * (optimum - curve[-1]))
    success_rate = np.mean(np.array(gaps) < 1e-9)
    return [len(gaps), f"{success_rate:.0%}", *format_values([np.mean(gaps), max(gaps)])]


def report_scenery():
    """Print the scenery paper's accuracy and robustness tests, and a check of its GA."""
    with tempfile.TemporaryDirectory() as directory:
        for name in granger_search.NATURAL_CLASSES:
            dataset = common.link_files(common.find_files(f"scenes8/{name}"), directory)
        runs = {
            name: train_model(dataset, "granger", overrides)
            for name, overrides in GRANGER_VARIANTS.items()
        }
        runs["`hybrid`"] = train_model(dataset, "hybrid")
        rows = [
            [name, *format_values([compute_accuracy(run), score_files(run, run.samples.files)])]
            for name, run in runs.items()
        ]
        print_table("Four natural scenes", ["Method", "Cross-validation", "Resubstitution"], rows)
        pair, rows = (runs["`granger`"], runs["`hybrid`"]), []
        for name, corrupt in generate_corruptions():
            scores = (score_files(r, r.samples.files, r.folds.sample_folds, corrupt) for r in pair)
            rows.append([name, *format_values(scores)])
        print_table("Corrupted held-out images", ["Test", "`granger`", "`hybrid`"], rows)
    rows = [
        [
            len(run.samples.classes),
            f"{compute_accuracy(run):.1f}",
            *compare_with_exhaustive_search(run),
        ]
        for run in (runs["`granger`"], train_model("scenes8", "granger"))
    ]
    header = ["Classes", "Cross-validation", "GA runs", "Optimal", "Mean gap", "Worst gap"]
    print_table("The GA against all 4,095 masks", header, rows)


report_search = granger_search.main


def report_leaves():
    """Print the leaf paper's test on random draws of species, and cross-validation on all."""
    species = [common.find_files(path) for path in sorted(common.get_data_path("leaves").iterdir())]
    methods, rng, rows = ("mutual-information", "hybrid"), np.random.default_rng(0), []
    for count in (2, 3):
        scores = []
        for _ in range(LEAF_DRAW_COUNT):
            drawn = [rng.permutation(species[i]) for i in rng.permutation(len(species))[:count]]
            train, test = np.hsplit(np.array([f[: 2 * LEAVES_PER_SPECIES] for f in drawn]), 2)
            with tempfile.TemporaryDirectory() as directory:
                dataset = common.link_files(train.ravel(), directory)
                scores.append([score_files(train_model(dataset, m), test.ravel()) for m in methods])
        cells = [f"{s.mean():.1f} ({s.min():.0f} to {s.max():.0f})" for s in np.transpose(scores)]
        rows.append([f"{count} species, {LEAVES_PER_SPECIES} leaves each to train", *cells])
    cells = format_values(compute_accuracy(train_model("leaves", method)) for method in methods)
    print_table("Leaves", ["Test", *methods], [*rows, ["All species, cross-validation", *cells]])


def report_butterflies():
    """Print the accuracy of `laws` for each input size, mask size and classifier."""
    kinds, rows = ("nearest-neighbour", "svm", "elm"), []
    for input_size, mask_size in ((256, 3), (256, 5), (256, 7), (512, 5)):
        overrides = {"side": input_size, "blocks": {"laws": {"sizes": [mask_size]}}}
        variants = [overrides | {"classifier": {"kind": kind}} for kind in kinds]
        runs = (train_model("butterflies", "laws", variant) for variant in variants)
        rows.append([input_size, mask_size, *format_values(map(compute_accuracy, runs))])
    print_table("Butterflies, cross-validation", ["Input size", "Mask size", *kinds], rows)
    print(f"\n`hybrid`: {compute_accuracy(train_model('butterflies')):.1f}")


if __name__ == "__main__":
    common.run_sections(globals())
