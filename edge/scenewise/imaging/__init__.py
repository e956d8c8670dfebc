"""Frames and their preprocessing: validation, bit depth, cropping and resizing."""
