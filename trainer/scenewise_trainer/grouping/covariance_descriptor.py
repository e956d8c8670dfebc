"""An image's signature, by which near-duplicates are found. It is the same for every method.

The signature is a region covariance descriptor: the matrix logarithm of the correlations between
the filter bank's channels, taken over the cells. A shift or a change of exposure barely affects it.
Two separate images, even of one texture, differ by the sampling error of those correlations. So
distances have an absolute scale, which does not depend on the rest of the dataset.
"""

import numpy as np
from numpy.typing import NDArray

from scenewise.features.filter_bank import CHANNEL_COUNT, compute_cell_maps
from scenewise.imaging.frame import Frame
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View

SIGNATURE_INPUT_SIZE = 128
_UPPER_TRIANGLE = np.triu_indices(CHANNEL_COUNT)
# These make the distance between two signatures the root mean square of the eigenvalues of the
# difference between their matrices.
_WEIGHTS = np.where(np.equal(*_UPPER_TRIANGLE), 1, np.sqrt(2)) / np.sqrt(CHANNEL_COUNT)
_STD_EPSILON, _EIGENVALUE_EPSILON = 1e-3, 2e-3  # some channels are constant, or sums of others

SIGNATURE_LENGTH = len(_WEIGHTS)


def compute_signature(frame: Frame, view: View) -> NDArray[np.float16]:
    """Return the signature of `frame` within `view`, shape (SIGNATURE_LENGTH,)."""
    image = resize_frame(frame, view, SIGNATURE_INPUT_SIZE)
    cells = compute_cell_maps(image).reshape(CHANNEL_COUNT, -1).astype(float)
    cells -= cells.mean(axis=1, keepdims=True)
    cells /= cells.std(axis=1, keepdims=True) + _STD_EPSILON
    eigenvalues, eigenvectors = np.linalg.eigh(cells @ cells.T / cells.shape[1])
    log_matrix = eigenvectors * np.log(eigenvalues + _EIGENVALUE_EPSILON) @ eigenvectors.T
    return (log_matrix[_UPPER_TRIANGLE] * _WEIGHTS).astype(np.float16)
