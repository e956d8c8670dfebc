"""Distillation and quantization of the bundled network. See docs/backbone.md."""
