"""A randomized test of one camera: frames, gaps, delays, repeated timestamps and sender changes."""

from collections import Counter
from dataclasses import dataclass
from math import inf

import numpy as np
import pytest

from scenewise.decision.results import Prediction
from scenewise.imaging.frame import Frame
from scenewise.quality.occlusion import THUMBNAIL_LENGTH
from scenewise.transport.delay import CLOCK_DRIFT
from tests.support.runtime_simulator import PixelModel, RuntimeSimulator

SECOND_NS = 10**9
WALL_OFFSET_NS = 18 * 10**17  # the wall clock minus the monotonic clock
BLACK, INVALID = 2, 3  # values of the first pixel; 0 and 1 are the classes
FRAME_COUNT = 3000
# Each view's thumbnail is a window of this noise, at the view's index.
NOISE = np.random.default_rng(0).uniform(0, 255, FRAME_COUNT + THUMBNAIL_LENGTH).astype(np.float32)


class ViewModel(PixelModel):
    """The first pixel is the frame's content. The second row is the index of its view."""

    def predict_context(self, context):
        content = context.frame.pixels[0, 0, 0]
        if content == INVALID:
            raise ValueError("invalid frame")
        scores = {name: float(index == content % 2) for index, name in enumerate(self.classes)}
        fault = "damaged" if context.frame.is_corrupted else "black" if content == BLACK else None
        return Prediction(scores, 0.1, fault)

    def create_thumbnail(self, frame):
        high_byte, low_byte = frame.pixels[1].ravel().tolist()
        start = 256 * high_byte + low_byte
        return NOISE[start : start + THUMBNAIL_LENGTH].copy()


@dataclass
class Sender:
    clock_offset_ns: int
    timestamp_ns: int = 0  # of its last frame
    min_offset_ns: float = inf  # of arrival time minus timestamp
    min_offset_time_ns: int = 0  # when that minimum was last reached
    frame_count: int = 0


@dataclass
class GroundTruth:
    has_fault: bool
    delay_ns: float  # relative to the sender's fastest frame
    max_drift_ns: float  # how much of the delay could be clock drift
    view_index: int
    arrived_ns: int


def simulate_camera(seed):
    """Yield each published message, with the GroundTruth of its frame or None."""
    rng = np.random.default_rng(seed)
    simulator = RuntimeSimulator(ViewModel(), rate=rng.choice([None, 10]))
    senders = [Sender(offset_s * SECOND_NS) for offset_s in (0, -20, 45)]
    sender, content, view_index, is_frozen, delay_ns = senders[0], 0, 0, False, 0
    ground_truths, batch = {}, []
    gaps_s = rng.choice([0, 1 / 30, 0.3, 1.5, 5], FRAME_COUNT, p=[0.03, 0.92, 0.03, 0.015, 0.005])
    for frame_index, gap_s in enumerate(gaps_s.tolist()):
        is_transit_gap = rng.random() < 0.3  # rather than a pause at the camera
        if gap_s and batch:
            for message in simulator.step(*batch):
                yield message, ground_truths.get(message.frame)
            batch = []
        yield from ((message, None) for message in simulator.advance_clock(gap_s))
        now_ns, gap_ns = simulator.now_ns, int(gap_s * SECOND_NS)
        delay_ns = delay_ns + gap_ns if is_transit_gap else max(0, delay_ns - gap_ns)
        if rng.random() < 0.01:
            sender = senders[rng.integers(3)]
        if rng.random() < 0.05:
            content = rng.choice([0, 1, BLACK, INVALID], p=[0.4, 0.4, 0.1, 0.1])
        is_frozen ^= rng.random() < 0.01
        view_index += not is_frozen
        if rng.random() > 0.05 or sender.frame_count < 2:  # otherwise it repeats its timestamp
            captured_ns = now_ns - delay_ns + WALL_OFFSET_NS + sender.clock_offset_ns
            sender.timestamp_ns = max(sender.timestamp_ns + 1, captured_ns)
        sender.frame_count += 1
        if (offset_ns := now_ns - sender.timestamp_ns) < sender.min_offset_ns + 1000:
            sender.min_offset_ns, sender.min_offset_time_ns = offset_ns, now_ns
        is_corrupted = rng.random() < 0.02
        ground_truths[frame_index] = GroundTruth(
            has_fault=content >= BLACK or is_corrupted,
            delay_ns=offset_ns - sender.min_offset_ns,
            max_drift_ns=(now_ns - sender.min_offset_time_ns) * CLOCK_DRIFT,
            view_index=view_index,
            arrived_ns=now_ns,
        )
        frame = Frame(np.array([[content, 0], divmod(view_index, 256)], np.uint8))
        times = {"captured_ns": sender.timestamp_ns, "arrived_wall_ns": now_ns + WALL_OFFSET_NS}
        origin = {"frame": frame_index, "sender": sender.clock_offset_ns}
        batch.append(
            simulator.create_frame("front", frame, is_corrupted=is_corrupted, **times, **origin)
        )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_no_label_comes_from_faulty_frozen_or_late_frame(seed):
    reasons, view_start_ns = Counter(), {}
    for message, truth in simulate_camera(seed):
        reasons[message.reason] += 1
        assert (message.status == "ok") == (message.label is not None)
        if truth:
            view_start_ns.setdefault(truth.view_index, truth.arrived_ns)
        if message.status == "ok":
            assert not truth.has_fault
            assert truth.delay_ns <= max(SECOND_NS, 0.98 * SECOND_NS + truth.max_drift_ns)
            assert truth.arrived_ns - view_start_ns[truth.view_index] < 2 * SECOND_NS
            assert message.monotonic_ns - truth.arrived_ns < SECOND_NS
    assert reasons.keys() >= {None, "black", "damaged", "frozen", "late", "timeout"}
