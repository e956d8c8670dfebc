"""Every shipped reader, through a stall and a power cut. The benchmark uses longer stalls."""

import time

from tests.support.loopback import TcpRelay, wait_until
from tests.support.stalls import (
    build_label_message,
    monotonic_ms,
    read_printed_timestamps,
    stall_all_readers,
    start_label_readers,
)


def test_stalled_readers_recover_without_stale_labels(rig, model_path, scene, tmp_path):
    # The stall must outlast the heartbeat timeouts, after which libzmq could abort.
    results = stall_all_readers(rig, model_path, scene[1], tmp_path, stall_s=5)
    failures = {
        reader: result
        for reader, result in results.items()
        if not result.is_alive or result.stale_count or result.recovery_s is None
    }
    assert len(results) >= 8 and failures == {}


def test_label_readers_recover_from_blackholed_connection(rig, tmp_path):
    publisher = rig.bind_publisher(rig.labels_endpoint)
    relay = rig.close_on_exit(TcpRelay(rig.labels_endpoint))
    readers = start_label_readers(rig, relay.endpoint, tmp_path).values()

    def send_and_check_received(since_ms):
        publisher.send(build_label_message())
        time.sleep(0.05)
        return all(max(read_printed_timestamps(reader), default=0) > since_ms for reader in readers)

    wait_until(lambda: send_and_check_received(0))
    relay.blackhole_connections()
    blackholed_ms = monotonic_ms()
    wait_until(lambda: send_and_check_received(blackholed_ms))
