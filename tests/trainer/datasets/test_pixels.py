import numpy as np

from scenewise_trainer.datasets.pixels import compute_fingerprint
from scenewise_trainer.datasets.synthetic import draw_landscape


def test_fingerprint_does_not_depend_on_memory_layout():
    image = draw_landscape("field", 0)
    assert compute_fingerprint(image) == compute_fingerprint(np.asfortranarray(image))


def test_fingerprint_changes_with_one_level_in_one_pixel():
    rng, image = np.random.default_rng(0), draw_landscape("field", 0)
    fingerprints = {compute_fingerprint(image)}
    for row in range(0, 256, 4):
        modified = image.copy()
        modified[row, rng.integers(256), rng.integers(3)] += 1
        fingerprints.add(compute_fingerprint(modified))
    assert len(fingerprints) == 65
    assert 0 <= min(fingerprints) <= max(fingerprints) < 2**63
