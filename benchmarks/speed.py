"""Times `model.classify` beside the peer, in several fresh processes.

python -m benchmarks.speed MODEL...

The ratio can differ by a third from one process to the next, so each figure is a median.
"""

import multiprocessing
import sys
from pathlib import Path

import numpy as np

import scenewise
from benchmarks import common
from benchmarks.peer import Peer

RUN_COUNT = 5
TURN_LENGTHS = {"Warm": 25, "Cold": 1}  # in frames
HEADER = [column for name in TURN_LENGTHS for column in (name, "Peer", "Times as fast")]
TITLE = f"`model.classify` on 640×480, one thread: ms, median of {RUN_COUNT} runs (range)"


def load_variants(path):
    """Return a list of variants of the model at `path`, and one of the peer: here, one of each."""
    return [scenewise.load(path)], [Peer()]


def time_model(path, load=load_variants, frame_count=100):
    """Return median ms, indexed by (run, turn length, [scenewise, peer]).

    Each run has a new process. Of the variants that `load(path)` returns, the fastest counts.
    """
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        arguments = [(path, load, frame_count)] * RUN_COUNT
        return np.array(pool.starmap(_time_one_run, arguments, chunksize=1))


def _time_one_run(path, load, frame_count):
    frames, (models, peers) = common.generate_frames(640, 480, frame_count), load(path)
    functions = [variant.classify for variant in models + peers]
    medians_ms = (
        common.measure_median_ms(functions, frames, turn_length=length)
        for length in TURN_LENGTHS.values()
    )
    return [[ms[: len(models)].min(), ms[len(models) :].min()] for ms in medians_ms]


def format_cells(times_ms):
    """Return the cells under HEADER for a result of `time_model`."""
    cells = []
    for model_ms, peer_ms in times_ms.transpose(1, 2, 0):
        low, median, high = np.quantile(peer_ms / model_ms, [0, 0.5, 1])
        ratio = f"{median:.3g} ({low:.3g}–{high:.3g})"
        cells += [f"{np.median(model_ms):.3g}", f"{np.median(peer_ms):.3g}", ratio]
    return cells


if __name__ == "__main__":
    common.print_machine()
    rows = ([Path(path).stem, *format_cells(time_model(path))] for path in sys.argv[1:])
    common.print_table(TITLE, ["Model", *HEADER], rows)
