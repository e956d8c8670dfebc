"""Frame sources: files, V4L2 devices, network streams and commands that write raw video."""
