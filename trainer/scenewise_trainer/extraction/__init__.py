"""Extracts and caches the descriptors of images and augmented samples. Nothing here is fitted."""
