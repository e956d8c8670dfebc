"""Exports fitted classifiers and pretrained networks as verified ONNX graphs in a model file."""
