"""A second peer: MobileNetV3-Small fine-tuned end to end, on the same folds as `hybrid`.

`make bench-fine-tuned`, or `python -m benchmarks.fine_tuned [DATASET...]` in its environment.
"""

import math
import os
import sys
import tempfile
import time
from unittest.mock import patch

import cv2
import numpy as np
import timm
import torch

from benchmarks import common
from scenewise.media.images.reader import read_image
from scenewise_export.backbones.registry import NETWORKS
from scenewise_export.backbones.weights import IMAGENET_MEAN, IMAGENET_STD
from scenewise_trainer.datasets.folds import FOLD_COUNT

INPUT_SIZE, STORED_SIZE = 224, 256
EPOCH_COUNT, BATCH_SIZE = 6, 16
# For the backbone and the classifier. 1e-3 for both lost 7 points on `overhead`.
LEARNING_RATES = [2.5e-4, 2.5e-3]
# The `cv2.transform` matrix from BGR intensities to normalized RGB.
NORMALIZATION = np.column_stack([np.eye(3)[::-1], -IMAGENET_MEAN]) / IMAGENET_STD[:, None]


def create_network(class_count):
    """Return the network with its ImageNet backbone, and a new classifier."""
    network = timm.create_model("mobilenetv3_small_100", num_classes=class_count)
    tensors = NETWORKS["mobilenetv3-small"].weights.load_tensors()
    state = {k: torch.from_numpy(v) for k, v in tensors.items() if not k.startswith("classifier")}
    assert len(network.load_state_dict(state, strict=False).missing_keys) == 2
    torch.nn.init.zeros_(network.classifier.weight)  # protects the backbone in the first steps
    return network.to(memory_format=torch.channels_last)


def load_image(path):
    """Return a BGR square of STORED_SIZE."""
    return cv2.resize(read_image(path).pixels, (STORED_SIZE,) * 2, interpolation=cv2.INTER_AREA)


def augment_image(pixels, rng):
    """Return a random crop of at least half the area, with a random gain and horizontal flip."""
    area, aspect = rng.uniform(0.5, 1), (4 / 3) ** rng.uniform(-1, 1)
    height, width = (int(STORED_SIZE * min(1, area * a) ** 0.5) for a in (aspect, 1 / aspect))
    top, left = rng.integers(STORED_SIZE + 1 - np.array([height, width]))
    crop = cv2.resize(pixels[top : top + height, left : left + width], (INPUT_SIZE, INPUT_SIZE))
    crop = cv2.convertScaleAbs(crop, alpha=rng.uniform(0.8, 1.2))
    return cv2.flip(crop, 1) if rng.random() < 0.5 else crop


def compute_logits(network, images):
    """Return float32 logits. On a CPU, bfloat16 slows the depthwise layers' backward pass."""
    batch = np.array([cv2.transform(np.float32(image), NORMALIZATION) for image in images])
    return network(torch.from_numpy(batch).permute(0, 3, 1, 2))


def fine_tune_network(images, labels, class_count, rng):
    """Return a network trained for EPOCH_COUNT epochs, in evaluation mode."""
    network = create_network(class_count).train()
    batch_count = math.ceil(len(labels) / BATCH_SIZE)
    backbone = [p for name, p in network.named_parameters() if not name.startswith("classifier")]
    parameter_groups = [{"params": backbone}, {"params": network.classifier.parameters()}]
    optimizer = torch.optim.AdamW(parameter_groups, weight_decay=5e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATES, EPOCH_COUNT * batch_count, pct_start=0.15, cycle_momentum=False
    )
    for _ in range(EPOCH_COUNT):
        for batch in np.array_split(rng.permutation(len(labels)), batch_count):
            logits = compute_logits(network, [augment_image(images[i], rng) for i in batch])
            targets = torch.from_numpy(labels[batch]).long()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.1).backward()
            optimizer.step()
            scheduler.step()
    return network.eval()


def cross_validate(run):
    """Return the accuracy in percent on the folds of `run`. There is no early stopping."""
    labels, folds, rng = run.samples.labels, run.folds.sample_folds, np.random.default_rng(0)
    images = np.array([load_image(file) for file in run.samples.files])
    torch.manual_seed(0)
    predictions = np.empty_like(labels)
    for fold in range(FOLD_COUNT):
        train, test = folds != fold, np.flatnonzero(folds == fold)
        network = fine_tune_network(images[train], labels[train], len(run.samples.classes), rng)
        with torch.no_grad():
            for batch in np.array_split(test, math.ceil(len(test) / BATCH_SIZE)):
                resized = [cv2.resize(images[i], (INPUT_SIZE, INPUT_SIZE)) for i in batch]
                predictions[batch] = compute_logits(network, resized).argmax(1).numpy()
    return 100 * np.mean(predictions == labels)


def measure_dataset(name):
    """Return a row with the accuracy and CPU time of `hybrid`, and of the fine-tuned network."""
    start_s = time.process_time()
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, SCENEWISE_CACHE=cache):
        run = common.train_model(name)
    trained_s = time.process_time()
    accuracies = common.compute_accuracy(run), cross_validate(run)
    times_s = trained_s - start_s, time.process_time() - trained_s
    return [name, *common.format_values(accuracies), *common.format_values(times_s, ".0f")]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    cv2.setNumThreads(1)
    common.print_machine()
    title = f"Beside a peer fine-tuned for {EPOCH_COUNT} epochs: 5-fold accuracy, and CPU time"
    header = ["Dataset", "hybrid, %", "Fine-tuned, %", "hybrid, s", "Fine-tuned, s"]
    common.print_table(title, header, map(measure_dataset, sys.argv[1:] or common.DATASETS))
