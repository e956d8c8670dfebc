"""The model file: its archive and its manifest."""
