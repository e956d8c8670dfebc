"""Profiling, and model summaries as text."""
