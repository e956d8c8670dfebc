"""Offline classification of image and video files, and its output formats."""
