"""The ZeroMQ protocol for frames and labels. docs/protocol.md describes the messages."""

FRAMES_ENDPOINT = "tcp://127.0.0.1:5555"
LABELS_ENDPOINT = "tcp://127.0.0.1:5556"
TIMEOUT_S = 1.0  # the default lifetime of a label
MAX_CAMERAS = 64
