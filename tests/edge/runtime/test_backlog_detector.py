"""Backlogs, and the clock behaviour that resembles them. Times are simulated, in seconds."""

import numpy as np
import pytest

from tests.support.runtime_simulator import RuntimeSimulator


def to_wall_ns(time_s):
    return 18 * 10**17 + round(time_s * 1e9)


def send_frame(simulator, captured_s, wall_s, **fields):
    """Process one frame, and return the reason in the camera's latest message."""
    timestamps = {"captured_ns": to_wall_ns(captured_s), "arrived_wall_ns": to_wall_ns(wall_s)}
    simulator.step(simulator.create_frame(**timestamps, **fields))
    return simulator.manager.latest_messages["front"].reason


def simulate_gap(period_s, gap_s, age_s, **changed_fields):
    """Return the set of reasons for five frames of `age_s`, after five timely frames and a gap."""
    simulator, reasons = RuntimeSimulator(), []
    for index in range(10):
        is_after_gap = index >= 5
        simulator.advance_clock(gap_s if index == 5 else period_s)
        now_s = simulator.now_ns / 1e9
        fields = {"frame": index} | (changed_fields if is_after_gap else {})
        reasons.append(send_frame(simulator, now_s - age_s * is_after_gap, now_s, **fields))
    return set(reasons[5:])


def simulate_stream(capture_clock, wall_clock=lambda t: t, period_s=0.1, duration_s=30, **settings):
    """Return the reason after each frame. One that arrives at t has timestamp capture_clock(t)."""
    simulator, reasons = RuntimeSimulator(**settings), []
    for arrival_s in np.arange(0, duration_s, period_s).round(6).tolist():
        simulator.advance_clock(period_s)
        reasons.append(send_frame(simulator, capture_clock(arrival_s), wall_clock(arrival_s)))
    return reasons


def get_backlogged_capture_s(arrival_s):
    """Return the capture time behind a queue whose delay grows to 3 s and stays there."""
    return max(arrival_s - 3, arrival_s / 2)


@pytest.mark.parametrize("period_s", [0.03, 1, 5])
@pytest.mark.parametrize("pause_s", [0, 4])
def test_sudden_delay_is_late_at_any_frame_rate(period_s, pause_s):
    assert simulate_gap(period_s, gap_s=period_s + pause_s + 6, age_s=6) == {"late"}


RESTART_FIELDS = [{"sender": "another"}, {"frame": 0}, {"connection_id": 1}]


@pytest.mark.parametrize("fields", RESTART_FIELDS)
def test_restart_with_timestamp_jump_is_not_late(fields):
    assert simulate_gap(0.03, gap_s=30, age_s=20, **fields) == {None}


@pytest.mark.parametrize("fields", RESTART_FIELDS)
def test_restart_with_continuous_timestamps_is_late(fields):
    assert simulate_gap(0.03, gap_s=6.03, age_s=6, **fields) == {"late"}


@pytest.mark.parametrize("clock_offset_s", [0, 40, -10, 86_400])
def test_backlog_is_late_until_it_drains(caplog, clock_offset_s):
    def get_capture_s(arrival_s):  # the delay grows to 2 s, stays there, and is 0 again at 27 s
        return arrival_s - clock_offset_s - np.interp(arrival_s, [3, 13, 23, 27], [0, 2, 2, 0])

    reasons = simulate_stream(get_capture_s)
    assert set(reasons[:79]) == set(reasons[252:]) == {None}
    assert set(reasons[80:250]) == {"late"}
    assert caplog.text.count("--late-after") == 4  # one warning every five seconds
    assert set(simulate_stream(get_capture_s, late_after=0)) == {None}
    assert set(simulate_stream(get_capture_s, timeout=3)) == {None}


IRREGULAR_BACKLOG_CLOCKS = {
    "skipped frames": lambda t: t / 2 + 1.5 * max(0, t // 3 - 2),
    "one repeated timestamp": lambda t: get_backlogged_capture_s(t - 0.1 * (t == 10)),
    "all timestamps repeated": lambda t: get_backlogged_capture_s(t // 0.5 / 2),
    "stuck timestamp": lambda t: get_backlogged_capture_s(min(t, 10)),
    "one older frame": lambda t: get_backlogged_capture_s(t) - 5 * (t == 10),
    "swapped frames": lambda t: get_backlogged_capture_s(t + (0.1 if round(10 * t) % 2 else -0.1)),
    "clock stepped back": lambda t: get_backlogged_capture_s(t) - 5 * (t > 10),
}


@pytest.mark.parametrize("case", IRREGULAR_BACKLOG_CLOCKS)
def test_backlog_stays_late_with_irregular_timestamps(case):
    assert set(simulate_stream(IRREGULAR_BACKLOG_CLOCKS[case])[25:]) == {"late"}


IRREGULAR_FIELDS = {
    "counter wraparound": lambda index: {"frame": index % 16},
    "swapped frames": lambda index: {
        "frame": index ^ 1,
        "captured_ns": to_wall_ns(get_backlogged_capture_s((index ^ 1) / 10)),
    },
    "new socket for each frame": lambda index: {"sender": index},
    "missing timestamps": lambda index: {"captured_ns": None} if index % 3 == 0 else {},
}


@pytest.mark.parametrize("case", IRREGULAR_FIELDS)
def test_backlog_stays_late_with_irregular_headers(case):
    simulator = RuntimeSimulator()
    for index in range(100):
        simulator.advance_clock(0.1)
        captured_ns = to_wall_ns(get_backlogged_capture_s(index / 10))
        fields = {"captured_ns": captured_ns, "arrived_wall_ns": to_wall_ns(index / 10)}
        message = simulator.classify(
            simulator.create_frame(**fields | IRREGULAR_FIELDS[case](index))
        )
        assert message is None or index < 25
    assert simulator.classify(simulator.create_frame(sender="a sender without timestamps"))


@pytest.mark.slow
def test_persistent_backlog_is_never_mistaken_for_drift():
    reasons = simulate_stream(get_backlogged_capture_s, period_s=0.9, duration_s=10_000)
    assert set(reasons[3:]) == {"late"}


def test_old_frames_among_new_frames_get_no_label():
    simulator = RuntimeSimulator()
    for index in range(20):
        simulator.advance_clock(0.1)
        is_old = index in (10, 11)
        captured_ns = to_wall_ns(index / 10 - 5 * is_old)
        frame = simulator.create_frame(
            captured_ns=captured_ns, arrived_wall_ns=to_wall_ns(index / 10)
        )
        assert (simulator.classify(frame) is None) == is_old


def test_clock_slewed_to_correct_time_is_trusted_again():
    reasons = simulate_stream(lambda t: max(t, 2 + 0.92 * t))
    assert (reasons[200], reasons[-1]) == ("late", None)


CLOCKS_WITHOUT_BACKLOG = {
    "constant offset": {"capture_clock": lambda t: t - 20},
    "sender steps back": {"capture_clock": lambda t: t - 5 * (t > 10)},
    "sender steps forward": {"capture_clock": lambda t: t + 5 * (t > 10)},
    "receiver steps forward": {
        "capture_clock": lambda t: t,
        "wall_clock": lambda t: t + 5 * (t > 10),
    },
    "drift": {"capture_clock": lambda t: t * 0.9999, "late_after": 0.002},
    "recording at half speed": {"capture_clock": lambda t: t / 2 - 3600},
    "looping recording": {"capture_clock": lambda t: t % 4 - 10},
    "slow simulator": {"capture_clock": lambda t: t / 3 - 18e8},
    "nearly real-time simulator": {"capture_clock": lambda t: 0.95 * t - 18e8},
    "restarting simulator": {"capture_clock": lambda t: t % 12 / 3 - 18e8},
    "constant timestamp": {"capture_clock": lambda t: 0},
    "whole seconds": {"capture_clock": int},
}


@pytest.mark.parametrize("case", CLOCKS_WITHOUT_BACKLOG)
def test_clock_anomaly_without_backlog_is_not_late(case):
    assert set(simulate_stream(**CLOCKS_WITHOUT_BACKLOG[case])) == {None}
