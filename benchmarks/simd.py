"""The time per frame with the SIMD resize kernel, and with scalar loops in its place.

python -m benchmarks.simd MODEL...
"""

import sys
from functools import partial
from pathlib import Path

import numba
import numpy as np

import scenewise
from benchmarks import common
from scenewise.imaging import resize


@numba.njit
def resample_scalar(buffer, rows, row_weights, columns, column_weights, row_bytes, channels, image):
    """Equals `resize._resample`. `rows`, `columns` and `channels` are that function's offsets."""
    filtered_row = np.empty(row_bytes, np.uint16)
    for y in range(len(rows)):
        filtered_row[:] = resize.WEIGHT_SUM // 2
        for tap in range(rows.shape[1]):
            row, weight = buffer[rows[y, tap] : rows[y, tap] + row_bytes], row_weights[y, tap]
            for index in range(row_bytes):
                filtered_row[index] += np.uint16(weight * row[index])
        for channel in range(3):
            for x in range(len(columns) if channels[channel] >= 0 else 0):
                total = np.uint32(0)
                for tap in range(columns.shape[1]):
                    offset = np.uint64(columns[x, tap] // resize.BLOCK_SIZE + channels[channel])
                    total += np.uint32(column_weights[x, tap] * (filtered_row[offset] >> 8))
                image[channel, y, x] = np.float32(total) * np.float32(1 / resize.WEIGHT_SUM)


def measure_model(path, frames):
    """Return the row for one model file, after checking that both kernels give the same scores."""
    model, simd_kernel = scenewise.load(path), resize._resample

    def classify_with(kernel, frame):
        resize._resample = kernel
        return model.classify(frame)

    functions = [partial(classify_with, kernel) for kernel in (simd_kernel, resample_scalar)]
    assert functions[0](frames[0]).scores == functions[1](frames[0]).scores
    simd_ms, scalar_ms = common.measure_median_ms(functions, frames)
    resize._resample = simd_kernel
    return Path(path).name, f"{simd_ms:.3f}", f"{scalar_ms:.3f}", f"{scalar_ms / simd_ms:.2f}×"


if __name__ == "__main__":
    frames = common.generate_frames(640, 480, 200)
    rows = (measure_model(path, frames) for path in sys.argv[1:])
    common.print_table("A 640×480 frame", ["Model", "SIMD, ms", "Scalar, ms", "Time ratio"], rows)
