"""Print one camera's scene whenever it changes. Needs pyzmq alone, on the runtime's own board.

python3 subscriber.py tcp://127.0.0.1:5556 front
"""

import json
import sys
import time
from urllib.parse import quote

import zmq

POLL_TIMEOUT_MS = 50
RECONNECT_AFTER_NS = 2 * 10**9


def connect_socket(endpoint: str, camera: str) -> zmq.Socket:
    """Return a SUB socket for the labels of `camera`."""
    # Set no ZeroMQ heartbeats: with them, libzmq aborts a reader that stalls.
    labels: zmq.Socket = zmq.Context.instance().socket(zmq.SUB)
    labels.subscribe(f"scene/{quote(camera, safe='')}/")
    labels.connect(endpoint)
    return labels


def main(endpoint: str, camera: str) -> None:
    labels, connected_ns = connect_socket(endpoint, camera), time.monotonic_ns()
    message, expires_ns, last_printed = None, 0, None
    while True:
        labels.poll(POLL_TIMEOUT_MS)
        while labels.poll(0):  # only the latest message matters
            message = json.loads(labels.recv_multipart()[1])
            expires_ns = message["monotonic_ns"] + message["valid_ms"] * 10**6
        now_ns = time.monotonic_ns()
        # A new socket replaces a dead connection, and discards any backlog.
        if now_ns > max(expires_ns, connected_ns) + RECONNECT_AFTER_NS:
            labels.close(linger=0)
            labels, connected_ns = connect_socket(endpoint, camera), now_ns
        # A dead runtime sends nothing, so a label has to expire here.
        if not message or now_ns > expires_ns:
            scene = "no label: expired"
        elif message["status"] == "ok":
            scene = message["label"]
        else:
            scene = f"no label: {message['reason']}"
        if scene != last_printed:
            print(last_printed := scene, flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: subscriber.py ENDPOINT CAMERA")
    main(*sys.argv[1:])
