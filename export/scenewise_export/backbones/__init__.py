"""Pretrained networks as ONNX feature graphs, and their registry."""
