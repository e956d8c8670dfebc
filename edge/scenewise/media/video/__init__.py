"""Decoders for video files and streams, with detection of corrupted frames."""
