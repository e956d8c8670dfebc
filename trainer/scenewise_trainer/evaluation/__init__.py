"""Scores a model on labelled data, and computes metrics from its predictions."""
