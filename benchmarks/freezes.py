"""How soon a freeze is detected after video encoding, and the false alarms on live video."""

import random
import sys
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks import common
from tests.support import freezes

SEED = 2  # the detector's limits were chosen with other seeds
FROZEN_CLIP_COUNT, LIVE_CLIP_COUNT = 150, 90
MAX_DELAY_S = 3
WIDTHS = {"car_standing": (320, 640), "car_highway": (480, 960), "drone_coast": (640, 1280)}
CLIP_BUILDERS = {
    "one image": lambda frames, rng: freezes.simulate_freeze(frames),
    "under a clock": lambda frames, rng: freezes.simulate_freeze(frames, clock=True),
    "loop of 2 to 8": lambda frames, rng: freezes.simulate_freeze(frames, rng.randint(2, 8)),
    "live": lambda frames, rng: frames[: freezes.DURATION_S * freezes.FPS],
}


@cache
def load_frames(name, width):
    """Return the frames of a video, resized to `width`."""
    return freezes.read_bgr_frames(common.get_data_path(f"video/{name}.mp4"), width)


def generate_clips(rng):
    """Yield each clip's kind, its random parameters, and its (timestamp, thumbnail) pairs."""
    for index in range(FROZEN_CLIP_COUNT + LIVE_CLIP_COUNT):
        kind = list(CLIP_BUILDERS)[index % 3 if index < FROZEN_CLIP_COUNT else 3]
        name = rng.choice(list(WIDTHS))
        width, input_size = rng.choice(WIDTHS[name]), rng.choice([128, 160])
        # At the two lowest bit rates, only a moving view is guaranteed to count as live.
        first_rate_index = 2 if kind == "live" and name == "car_standing" else 0
        encoding = (
            rng.choice(["x264", "x264", "x265", "x265", "mjpeg"]),
            rng.choice([0.02, 0.05, 0.15, 0.4][first_rate_index:]),
            rng.choice([12, 25, 50, 250]),
            rng.choice(["ultrafast", "veryfast", "camera", "medium" if width < 900 else "camera"]),
        )
        frames = CLIP_BUILDERS[kind](load_frames(name, width)[rng.randrange(25) :], rng)
        with tempfile.TemporaryDirectory() as directory:
            path = freezes.encode_video(frames, Path(directory, "clip.mkv"), *encoding)
            yield (
                kind,
                (name, width, input_size, *encoding),
                freezes.read_thumbnails(path, input_size),
            )


def main():
    delays_s, false_alarm_count = defaultdict(list), 0
    for kind, parameters, thumbnails in generate_clips(random.Random(SEED)):
        if kind == "live":
            has_failed = any(freezes.detect_frozen_frames(thumbnails).values())
            false_alarm_count += has_failed
        else:
            delays_s[kind].append(freezes.find_freeze_start(thumbnails) - freezes.ONSET_S)
            has_failed = delays_s[kind][-1] > MAX_DELAY_S
        if has_failed:
            print("Failed:", kind, *parameters, file=sys.stderr)
    rows = [
        [kind, len(delays), np.sum(np.array(delays) <= MAX_DELAY_S), f"{np.median(delays):.1f}"]
        for kind, delays in delays_s.items()
    ]
    header = ["Kind", "Clips", f"Frozen within {MAX_DELAY_S} s, and from then on", "Median, s"]
    common.print_table("Freezes", header, rows)
    print(f"\nLive clips with a false alarm: {false_alarm_count} of {LIVE_CLIP_COUNT}")


if __name__ == "__main__":
    main()
