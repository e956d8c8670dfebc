"""Serves the peer behind an imageZMQ socket. `echo` runs the same loop without a model.

python -m benchmarks.peer_server peer|echo FRAMES_ENDPOINT LABELS_ENDPOINT
"""

import json
import sys

import cv2
import imagezmq
import numpy as np
import zmq

from benchmarks.peer import Peer
from scenewise.imaging.color_conversion import convert_to_bgr
from scenewise.imaging.frame import Frame


def decode_frame(header, data):
    """Return the BGR pixels of a JPEG or raw frame message."""
    if "shape" not in header:
        return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    pixels = np.frombuffer(data, np.uint8).reshape(header["shape"])
    return convert_to_bgr(Frame(pixels, header["format"])) if "format" in header else pixels


def serve_labels(classify, frames_endpoint, labels_endpoint):
    """Publish `classify(header, data)` for the newest frame, forever."""
    socket = imagezmq.ImageHub(frames_endpoint, REQ_REP=False).zmq_socket
    publisher = zmq.Context().socket(zmq.PUB)
    publisher.bind(labels_endpoint)
    while True:
        header, data = socket.recv_json(), socket.recv(copy=False)  # as `recv_image` does
        while socket.poll(0):  # drain to the newest, as the runtime does
            header, data = socket.recv_json(), socket.recv(copy=False)
        message = {"camera": header["msg"], "best": str(classify(header, data))}
        publisher.send(b"scene/", zmq.SNDMORE)
        publisher.send(json.dumps(message).encode())


if __name__ == "__main__":
    kind, *endpoints = sys.argv[1:]
    cv2.setNumThreads(1)
    if kind == "peer":
        peer = Peer()
        serve_labels(lambda header, data: peer.classify(decode_frame(header, data)), *endpoints)
    else:
        serve_labels(lambda header, data: len(data), *endpoints)
