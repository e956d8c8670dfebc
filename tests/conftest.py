"""Fixtures for the whole suite. Shared data sets and models are read-only: copy before changing.

Heavy libraries are imported inside the fixtures, so that xdist's controller never loads them.
"""

import gc
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from threadpoolctl import threadpool_limits

import scenewise
from tests.support import shared_files, training
from tests.support.recipes import QUICK_RECIPE, TEXTURE_RECIPE

# A test that uses one of these, even through another fixture, is marked `slow`.
SLOW_FIXTURES = {
    "large_weights",
    "real_data_directory",
    "rig",
    "run_training",
    "train_model",
}


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if not SLOW_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    gc.freeze()  # modules and test items last for the whole run, so the collector can skip them


@pytest.fixture(scope="session", autouse=True)
def shared_directory(pytestconfig):
    """The parent of all shared files and of the descriptor cache. `--cache-clear` empties it."""
    directory = shared_files.prepare_shared_directory(pytestconfig.cache.mkdir("scenewise"))
    os.environ["SCENEWISE_CACHE"] = str(directory / "cache")
    return directory


@pytest.fixture(scope="session", autouse=True)
def single_blas_thread():
    """The tests' matrices are small, and idle BLAS threads spin against other workers."""
    with threadpool_limits(1):
        yield


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """A private descriptor cache, for tests that count cache misses or patch the extraction."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SCENEWISE_CACHE", str(directory))
    return directory


@pytest.fixture
def rig():
    from tests.support.loopback import LoopbackHarness

    with LoopbackHarness() as rig:
        yield rig


@pytest.fixture(scope="session")
def build_shared(shared_directory):
    """A function that calls `build(directory)` once for each `name`, and returns the directory."""

    def build_shared(name, build):
        source_path = Path(getattr(build, "func", build).__code__.co_filename)
        digest = shared_files.compute_digest(source_path.read_bytes())
        return shared_files.build_once(shared_directory / f"{name}-{digest}", build)

    return build_shared


@pytest.fixture
def run_training(tmp_path, tmp_path_factory):
    """A function that runs `scenewise train` and returns a TrainingResult, even after a failure."""

    def run_training(*arguments, recipe=QUICK_RECIPE, output_path=tmp_path / "out.model"):
        recipe_directory = tmp_path_factory.mktemp("recipe")
        return training.run_train_command(arguments, recipe, output_path, recipe_directory)

    return run_training


@pytest.fixture(scope="session")
def train_model(shared_directory, tmp_path_factory):
    """A function that trains successfully and returns a TrainingResult.

    It is memoized if all its input files are read-only, so do not call it while the product is
    patched.
    """
    read_only_roots = [shared_directory, os.environ.get("SCENEWISE_DATA", shared_directory)]

    def is_read_only(path):
        return any(path.is_relative_to(Path(root).resolve()) for root in read_only_roots)

    def train_model(*arguments, recipe=QUICK_RECIPE):
        train = partial(training.train_into_directory, arguments, recipe)
        if all(map(is_read_only, training.list_path_arguments(arguments))):
            digest = shared_files.compute_digest([*map(str, arguments)], recipe)
            directory = shared_files.build_once(shared_directory / f"model-{digest}", train)
        else:
            train(directory := tmp_path_factory.mktemp("model"))
        return training.read_training_result(directory)

    return train_model


@pytest.fixture(scope="session")
def real_data_directory():
    if "SCENEWISE_DATA" not in os.environ:
        pytest.skip("needs real images: set SCENEWISE_DATA to the directory that holds scenes8")
    return Path(os.environ["SCENEWISE_DATA"]).resolve()


@pytest.fixture(scope="session")
def synthetic_dataset(build_shared):
    """A directory with a subdirectory of 20 synthetic landscapes for each of four classes."""
    from tests.support.synthetic_data import write_dataset

    return build_shared("synthetic", partial(write_dataset, images_per_class=20))


@pytest.fixture(scope="session")
def small_dataset(build_shared):
    """The first six images of each class of `synthetic_dataset`."""
    from tests.support.synthetic_data import write_dataset

    return build_shared("small", partial(write_dataset, images_per_class=6))


@pytest.fixture(scope="session")
def mask_dataset(build_shared):
    """The path of a pairs.csv with 20 images and masks, beside its legend.csv."""
    from tests.support.grids import write_mask_dataset

    return build_shared("masks", write_mask_dataset) / "pairs.csv"


@pytest.fixture(scope="session")
def model_path(build_shared, synthetic_dataset):
    """A `texture` model of `synthetic_dataset`. Tests that are not slow may use it."""
    train = partial(training.train_into_directory, [synthetic_dataset], TEXTURE_RECIPE)
    return training.read_training_result(build_shared("texture-model", train)).model_path


@pytest.fixture(scope="session")
def model(model_path):
    return scenewise.load(model_path)


@pytest.fixture(scope="session")
def hybrid_model_path(train_model, synthetic_dataset):
    """A model of the default method, which includes the bundled int8 network."""
    return train_model(synthetic_dataset, "--method=hybrid", "--copies=0").model_path


@pytest.fixture(scope="session")
def large_model_path(train_model, build_shared, synthetic_dataset):
    """A model with keyframe inference, whose `large_network` block is a tiny network."""
    import onnx

    from tests.support import networks

    def write_recipe(directory):
        onnx.save(networks.build_tiny_network(), directory / "tiny.onnx")
        (directory / "tiny.toml").write_text(networks.LARGE_NETWORK_RECIPE)

    recipe_path = build_shared("large-recipe", write_recipe) / "tiny.toml"
    return train_model(synthetic_dataset, "--method", recipe_path, "--copies=0").model_path


@pytest.fixture(scope="session")
def grid_model_path(train_model, build_shared, mask_dataset):
    """A `texture` grid model, in a copy of the directory of `mask_dataset`."""
    legend_path = mask_dataset.with_name("legend.csv")
    result = train_model(mask_dataset, "--legend", legend_path, "--method=texture")

    def copy_model_and_dataset(directory):
        shutil.copytree(mask_dataset.parent, directory, dirs_exist_ok=True)
        shutil.copy(result.model_path, directory / "grid.model")

    return build_shared("grid-model", copy_model_and_dataset) / "grid.model"


@pytest.fixture(scope="session")
def large_weights():
    """Skip the test unless the weights of the `accurate` method are available."""
    from scenewise_export.backbones.registry import NETWORKS

    try:
        NETWORKS["dinov2-small"].weights.fetch_file()
    except scenewise.ScenewiseError as error:
        pytest.skip(f"needs the weights of `accurate`: {error}")
