"""Runs a reader whose Python threads stall on SIGUSR1, while ZeroMQ's threads keep running.

python -m tests.support.stalling_reader SECONDS subscribe|bridge|run|SCRIPT ARGUMENT...
"""

import ctypes
import runpy
import signal
import sys
import time

import scenewise
from tests.support.ros_mocks import create_bridge


def run_reader(stall_s, reader, *arguments):
    # A call through `PyDLL` holds the GIL, so it blocks every Python thread.
    signal.signal(signal.SIGUSR1, lambda *_: ctypes.PyDLL(None).sleep(int(stall_s)))
    if reader == "subscribe":
        for message in scenewise.subscribe(*arguments):
            print(message.label, flush=True)
    elif reader == "bridge":
        bridge = create_bridge(camera="front", labels=arguments[0], frames=arguments[1])
        while True:
            time.sleep(0.005)
            bridge.timer()
            while bridge.published:
                results = bridge.published.pop(0).results
                print(*(result.class_id for result in results), flush=True)
    elif reader == "run":
        sys.argv[1:] = [reader, *arguments]
        runpy.run_module("scenewise", run_name="__main__")
    else:
        sys.argv[1:] = arguments
        runpy.run_path(reader, run_name="__main__")


if __name__ == "__main__":
    run_reader(*sys.argv[1:])
