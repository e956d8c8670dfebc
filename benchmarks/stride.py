"""How often `doctor` finds the true stride after a stride mismatch, and its false alarms.

python -m benchmarks.stride [IMAGE_COUNT]

The simulated cases use IMAGE_COUNT images of SCENEWISE_DATA. The last check uses all of them.
"""

import sys
from collections import defaultdict

import cv2
import numpy as np

from benchmarks import common
from scenewise.sources.stride_estimation import detect_stride_mismatch
from tests.support.stride_patterns import (
    BYTES_PER_PIXEL,
    PADDING_FILLS,
    apply_stride_like_distortion,
    draw_diagonal_texture,
    simulate_raw_read,
)

SIZES = [(320, 240), (640, 480), (960, 540), (1280, 720), (1920, 1080)]
SIZE_PROBABILITIES = [0.4, 0.3, 0.15, 0.1, 0.05]


def read_even_image(path):
    """Return a BGR image cropped to an even width and height, as chroma subsampling needs."""
    bgr = cv2.imread(str(path))
    return np.ascontiguousarray(bgr[: len(bgr) // 2 * 2, : bgr.shape[1] // 2 * 2])


def run_trials(rng, path):
    """Yield each case's name, its categories, and the detected and expected stride, or None."""
    size = SIZES[rng.choice(len(SIZES), p=SIZE_PROBABILITIES)]
    bgr = cv2.resize(read_even_image(path), size, interpolation=cv2.INTER_CUBIC)
    width, format, fill = size[0], rng.choice(list(BYTES_PER_PIXEL)), rng.choice(PADDING_FILLS)
    row_bytes, padding = width * BYTES_PER_PIXEL[format], int(rng.choice(2 ** np.arange(8)))
    padding += padding % 2 * (format in ("i420", "nv12"))
    stride = row_bytes + padding
    wrong_width = int(rng.choice([width - 2, width + 32, width / 2, width / 1.5, 2 * width]))
    cases = {  # the image, its true padding, the declared geometry, and the expected stride
        "undeclared padding": (bgr, padding, {}, stride),
        "wrong stride": (bgr, padding, {"stride": stride + padding}, stride),
        "wrong width": (bgr, 0, {"width": wrong_width // 2 * 2}, row_bytes),
        "correct, padded": (bgr, padding, {"stride": stride}, None),
        "correct, diagonal texture": (draw_diagonal_texture(rng, *size), 0, {}, None),
        "correct, stride-like distortion": (apply_stride_like_distortion(rng, bgr), 0, {}, None),
    }
    for name, (image, true_padding, declared, expected) in cases.items():
        indices = (0, rng.integers(1, 30)) if expected else (0,)  # a correct source does not drift
        source = image, format, true_padding, fill
        reads = (simulate_raw_read(*source, frame_index=index, **declared) for index in indices)
        detected = next(filter(None, (detect_stride_mismatch(*read) for read in reads)), None)
        yield name, (format, f"{size[1]} rows"), detected, expected


def main(image_count=400):
    rng, root = np.random.default_rng(2), common.get_data_path(".")
    paths = [
        path
        for path in sorted(root.rglob("*"))
        if path.suffix.lower() in (".jpg", ".jpeg", ".png")
        and path.relative_to(root).parts[0] not in ("cases", "formats")
    ]
    outcomes, wrong_stride_count = defaultdict(lambda: defaultdict(list)), 0
    for path in rng.choice(paths, int(image_count), replace=False):
        for name, categories, detected, expected in run_trials(rng, path):
            wrong_stride_count += expected is not None and detected not in (expected, None)
            for category in ("all", *categories):
                outcomes[name][category].append(detected == expected)
    for name, by_category in outcomes.items():
        rates = (f"{key} {sum(flags)}/{len(flags)}" for key, flags in sorted(by_category.items()))
        print(f"{name}: {', '.join(rates)}", flush=True)
    print(f"wrong strides reported: {wrong_stride_count}", flush=True)
    format_by_path = {path: rng.choice(list(BYTES_PER_PIXEL)) for path in paths}
    false_alarms = [
        path
        for path, format in format_by_path.items()
        if detect_stride_mismatch(*simulate_raw_read(read_even_image(path), format))
    ]
    passed_count = len(paths) - len(false_alarms)
    print(f"correct, unmodified: {passed_count}/{len(paths)}", *false_alarms, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
