"""Wrappers for the two compute backends: ONNX Runtime and Numba."""
