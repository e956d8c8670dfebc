"""Stateless models that map a frame to class scores."""
