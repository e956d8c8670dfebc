"""Feature extraction: the feature blocks and their Numba kernels."""
