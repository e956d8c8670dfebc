"""The peer, trained and calibrated with the same folds and augmentations as scenewise."""

from functools import cache

import cv2
import numpy as np
from scipy.special import softmax
from tqdm import tqdm

from benchmarks.peer import Peer
from scenewise.media.images.reader import read_image
from scenewise_trainer.augmentation import transforms
from scenewise_trainer.datasets.folds import FOLD_COUNT
from scenewise_trainer.fitting.temperature import fit_temperature
from scenewise_trainer.recipe import AugmentationSettings

get_peer = cache(Peer)


@cache
def extract_peer_features(path, augmented_count):
    """Return a row of features for the image at `path`, then one for each augmented sample."""
    images = [pixels := read_image(path).pixels]
    if augmented_count:
        square = transforms.MaskedImage(cv2.resize(pixels, (transforms.AUGMENTATION_SIZE,) * 2))
        settings = AugmentationSettings(copies=augmented_count)
        rng = np.random.default_rng(int(pixels.sum()))
        images += [s.pixels for s in transforms.generate_augmented_samples(square, settings, rng)]
    return np.array([get_peer().extract_features(image) for image in images])


class PeerFolds:
    """The peer's cross-validation on the samples and folds of a TrainingRun.

    `logits` and the calibrated `scores` are indexed by (sample, class). Each sample's come from
    the model that held it out.
    """

    def __init__(self, run, is_augmented):
        augmented_count = AugmentationSettings().copies if is_augmented else 0
        self.labels, self.folds = run.samples.labels, run.folds.sample_folds
        files = tqdm(run.samples.files, "Peer", disable=None)
        self.features = np.array([extract_peer_features(file, augmented_count) for file in files])
        self.models = [self.fit(self.folds != fold) for fold in range(FOLD_COUNT)]
        pairs = zip(self.folds, self.features[:, 0], strict=True)
        self.logits = np.array([self.models[fold].compute_logits(row) for fold, row in pairs])
        self.scores = np.empty(self.logits.shape)
        for is_test in (self.folds == fold for fold in range(FOLD_COUNT)):
            temperature = fit_temperature(self.logits[~is_test], self.labels[~is_test])
            self.scores[is_test] = softmax(self.logits[is_test] / temperature, axis=1)
        self.accuracy = 100 * np.mean(self.logits.argmax(axis=1) == self.labels)

    def fit(self, is_selected=...):
        """Return a Peer fitted to the selected samples and their augmentations, by default all."""
        features = self.features[is_selected]
        labels = self.labels[is_selected].repeat(features.shape[1])
        return Peer().fit(features.reshape(len(labels), -1), labels)
