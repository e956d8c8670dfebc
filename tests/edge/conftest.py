import pytest

from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape


@pytest.fixture(scope="session")
def scenes():
    """A synthetic BGR image of each class, by name. The `model` fixture gives each status `ok`."""
    return {name: draw_landscape(name, 1) for name in CLASSES}


@pytest.fixture(scope="session")
def scene(scenes):
    """The (class name, image) of the first entry of `scenes`."""
    return next(iter(scenes.items()))
