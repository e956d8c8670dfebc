"""Utilities that every package uses: configuration parsing, atomic writes and formatting."""
