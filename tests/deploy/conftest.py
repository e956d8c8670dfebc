import cv2
import pytest

from scenewise_trainer.datasets.synthetic import draw_landscape


@pytest.fixture(scope="session")
def coast_image():
    return draw_landscape("coast", 1)


@pytest.fixture(scope="session")
def coast_path(coast_image, tmp_path_factory):
    path = tmp_path_factory.mktemp("coast") / "coast.png"
    cv2.imwrite(str(path), coast_image)
    return path
