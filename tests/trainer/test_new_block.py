"""A block with fitted parameters can be added without changing other blocks, fitting or export."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import scenewise
from scenewise.features.blocks import Block, Blocks
from scenewise.features.extractor import FeatureSettings
from scenewise.media.images.reader import read_image
from scenewise_export.model_writer import write_model
from scenewise_trainer.datasets.folds import SPLIT_COUNT, get_splits_trained_on
from scenewise_trainer.datasets.synthetic import draw_landscape
from scenewise_trainer.fitting.blocks import FittedBlock, fit_block
from scenewise_trainer.training.packaging import build_model_file
from tests.support.folds import cross_validate, load_untuned_recipe


@dataclass(frozen=True)
class MeanColorExtractor:
    def __call__(self, image):
        return image.mean(axis=(1, 2))


@dataclass(frozen=True)
class Tint(Block):
    """The distance in each channel from the image's mean color to the training set's."""

    def create_extractor(self, graphs):
        return MeanColorExtractor()

    def load_parameters(self, file):
        return file.arrays["mean_color"]

    def compute_features(self, descriptor, parameters):
        return np.abs(descriptor - parameters)


class FittedTint(FittedBlock):
    def save(self, file):
        file.arrays["mean_color"] = self.parameters


@fit_block.register
def fit_tint(block: Tint, data):
    totals = np.zeros((SPLIT_COUNT, 4))  # three channels, and the number of samples
    for sample_index, color in data.iter_descriptors():
        totals[get_splits_trained_on(data.folds.sample_folds[sample_index])] += [*color, 1]
    data.cluster.allreduce_sum(totals)
    return [FittedTint(np.float32(total[:3] / total[3])) for total in totals]


# These two classes replace the one line that would list the new block in `Blocks`.
@dataclass(frozen=True)
class BlocksWithTint(Blocks):
    tint: Tint | None = None


@dataclass(frozen=True)
class SettingsWithTint(FeatureSettings):
    blocks: BlocksWithTint = field(default_factory=BlocksWithTint)


@pytest.mark.slow
@pytest.mark.parametrize("causality", [{"textures": 3}, False], ids=["causality", "no-causality"])
def test_new_block_trains_saves_and_loads(small_dataset, tmp_path, monkeypatch, causality):
    monkeypatch.setattr("scenewise.inference.model.FeatureSettings", SettingsWithTint)
    overrides = {
        "blocks": {"causality": causality, "energies": {"bands": 1}},
        "selector": {"kind": "none"},
        "augment": {"copies": 0},
    }
    recipe = load_untuned_recipe("texture", overrides)
    recipe = replace(recipe, blocks=BlocksWithTint(**recipe.blocks.enabled, tint=Tint()))
    run = cross_validate(small_dataset, recipe)
    write_model(build_model_file(run, "tint"), tmp_path / "tint.model")

    model = scenewise.load(tmp_path / "tint.model")
    assert all(model.classify(draw_landscape(name, 99)).best == name for name in model.classes)
    frames = [read_image(path) for path in run.samples.files]
    images = [model.extractor.preprocess_frame(frame, model.view) for frame in frames]
    colors = np.mean(images, axis=(2, 3))
    for split_index, split in enumerate(run.splits):
        mean_color = colors[run.folds.get_training_mask(split_index)].mean(axis=0)
        np.testing.assert_allclose(split.fitted_parameters["tint"], mean_color, atol=0.01)

    # The new block follows one without parameters, so this also checks the order of the features.
    outputs = np.array([model.compute_self_test_vector(frame.pixels) for frame in frames])
    features = outputs[:, : -len(model.classes) - 1]
    np.testing.assert_allclose(features[:, -3:], np.abs(colors - mean_color), atol=0.01)
    head = run.splits[-1].head
    reference = LinearDiscriminantAnalysis("lsqr", recipe.classifier.shrinkage)
    reference.fit((features - head.offset) * head.scale, run.samples.labels)
    np.testing.assert_allclose(head.estimator.coef_, reference.coef_, 1e-3, 1e-2)
