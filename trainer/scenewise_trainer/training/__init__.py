"""The training pipeline, from a dataset to a model file."""
