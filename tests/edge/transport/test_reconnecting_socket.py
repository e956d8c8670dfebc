import time
from contextlib import closing

import pytest
import zmq

from scenewise.errors import ScenewiseError
from scenewise.transport import reconnecting_socket
from scenewise.transport.keys import generate_keys
from scenewise.transport.socket_factory import SocketFactory
from tests.support.loopback import (
    TcpRelay,
    find_free_port,
    shorten_connection_timeouts,
    wait_until,
)


def maintain_until(subscriber, condition, timeout_s=30):
    def maintain_and_check():
        subscriber.socket.poll(0)
        subscriber.maintain()
        return condition()

    wait_until(maintain_and_check, timeout_s)


def test_reconnect_drops_backlog_at_both_ends_even_after_poll(rig, factory):
    sender, subscriber = rig.bind_publisher(), factory.subscribe(rig.frames_endpoint, b"", rcvhwm=4)
    for _ in range(20):
        sender.wait_for_subscriber()
        for _ in range(200):
            sender.send([b"old", bytes(100_000)])
        assert subscriber.socket.poll(30_000)
        subscriber.reconnect()
        assert not subscriber.socket.poll(10)
    sender.wait_for_subscriber().send([b"new", b""])
    assert subscriber.socket.poll(30_000) and subscriber.socket.recv_multipart()[0] == b"new"


def test_idle_connection_stays_open_and_logs_nothing(rig, factory, caplog, monkeypatch):
    shorten_connection_timeouts(monkeypatch)
    sender, subscriber = rig.bind_publisher(), factory.subscribe(rig.frames_endpoint, b"")
    sender.wait_for_subscriber()
    deadline_s = time.monotonic() + 1  # longer than every timeout
    maintain_until(subscriber, lambda: time.monotonic() > deadline_s)
    sender.send([b"frame"])
    assert subscriber.socket.poll(30_000) and subscriber.connection_count == 1
    assert caplog.messages == []


def test_handshake_timeout_is_logged_once_and_retried(rig, factory, caplog, monkeypatch):
    shorten_connection_timeouts(monkeypatch)
    sender, relay = rig.bind_publisher(), rig.close_on_exit(TcpRelay(rig.frames_endpoint))
    relay.blackhole_new_connections = True
    subscriber = factory.subscribe(relay.endpoint, b"")
    maintain_until(subscriber, lambda: caplog.messages, timeout_s=10)  # ZeroMQ's default is 30 s
    relay.blackhole_new_connections = False
    maintain_until(subscriber, lambda: sender.socket.poll(0))
    assert caplog.messages == [f"{relay.endpoint} {reconnecting_socket._TIMEOUT_ERROR}"]
    assert "keys" not in caplog.text


def test_relay_without_upstream_is_not_reported_as_key_mismatch(rig, factory, caplog):
    subscriber = factory.subscribe(rig.close_on_exit(TcpRelay(rig.frames_endpoint)).endpoint, b"")
    maintain_until(subscriber, lambda: reconnecting_socket._CLOSED_ERROR in caplog.text)
    assert "keys" not in caplog.text


def test_missing_client_keys_are_reported(rig, factory, tmp_path, caplog):
    generate_keys(tmp_path, ["laptop"])
    with closing(SocketFactory(tmp_path / "vehicle")) as server_factory:
        rig.close_on_exit(server_factory.bind(zmq.XPUB, rig.labels_endpoint))
        subscriber = factory.subscribe(rig.labels_endpoint, b"")
        maintain_until(subscriber, lambda: "scenewise keys" in caplog.text)


def test_connecting_to_wildcard_host_raises(factory):
    port = find_free_port()
    with pytest.raises(ScenewiseError, match=rf"tcp://\*:{port}.*tcp://127.0.0.1:"):
        factory.subscribe(f"tcp://*:{port}", b"")
