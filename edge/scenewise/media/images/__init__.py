"""Decoders for still images."""
