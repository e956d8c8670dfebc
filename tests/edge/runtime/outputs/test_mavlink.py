"""The MAVLink output, with pymavlink as the ground station."""

import os
import socket
import sys
import time
from contextlib import closing
from itertools import pairwise
from types import SimpleNamespace

import pytest
from pymavlink import mavutil
from pymavlink.dialects.v20 import common

from scenewise.errors import ScenewiseError
from scenewise.runtime.config import load_config
from scenewise.runtime.outputs.mavlink import MavlinkOutput, check_link
from scenewise.runtime.outputs.mavlink_values import (
    ValueGroup,
    ValueScheduler,
    assign_class_codes,
    find_code_problems,
)
from scenewise.transport.label_message import LabelMessage
from tests.support.loopback import WAIT_TIMEOUT_S, build_raw_message, find_free_port, wait_until


class GroundStation:
    """Parses MAVLink messages from the bytes that `read()` returns."""

    def __init__(self, read):
        self._read, self._parser = read, common.MAVLink(None)

    def receive_matching(self, message_type, **expected):
        def read_match():
            while message := self._parser.parse_char(self._read() or b""):
                if (
                    message.get_type() == message_type
                    and expected.items() <= message.to_dict().items()
                ):
                    return message

        return wait_until(read_match)

    def receive_value(self, name, **expected):
        return self.receive_matching("NAMED_VALUE_FLOAT", name=name, **expected).value


@pytest.fixture
def udp(rig):
    """A link, and the GroundStation that listens on it."""
    port = find_free_port()
    connection = rig.close_on_exit(mavutil.mavlink_connection(f"udpin:127.0.0.1:{port}"))
    return f"udpout:127.0.0.1:{port}", GroundStation(connection.recv)


@pytest.fixture
def short_heartbeat_interval(monkeypatch):
    """This also shortens the interval between status texts and between retries."""
    monkeypatch.setattr("scenewise.runtime.outputs.mavlink._HEARTBEAT_INTERVAL_S", 0.1)


def build_mock_models(*classes):
    return {"": SimpleNamespace(classes=classes)}


def open_output(rig, link, classes=("coast", "forest"), **settings):
    config = load_config(model="unused", mavlink=link, **{"mavlink_rate": 50} | settings)
    return rig.close_on_exit(MavlinkOutput(config, build_mock_models(*classes)))


def build_ok_message(label, camera="front", valid_ms=60_000):
    times = {"monotonic_ns": time.monotonic_ns(), "valid_ms": valid_ms}
    return LabelMessage(camera=camera, status="ok", label=label, confidence=0.75, **times)


def test_ground_station_receives_heartbeat_values_and_text(rig, udp, model_path, scene):
    link, station = udp
    rig.start_service(
        model_path, mavlink=link, mavlink_system=7, class_codes={scene[0]: 42}, timeout=600
    )
    sender, _ = rig.connect_peers()
    heartbeat = station.receive_matching("HEARTBEAT", type=common.MAV_TYPE_ONBOARD_CONTROLLER)
    assert (heartbeat.get_srcSystem(), heartbeat.get_srcComponent()) == (7, 191)
    assert (station.receive_value("SCN_STATUS"), station.receive_value("SCN_CLASS")) == (4, 0)
    sender.send(build_raw_message(scene[1]))
    station.receive_value("SCN_STATUS", value=1)
    assert station.receive_value("SCN_CLASS") == 42
    assert 0.5 < station.receive_value("SCN_CONF") <= 1
    station.receive_matching("STATUSTEXT", text=f"Scene: {scene[0]}")


def test_ground_station_receives_every_model_and_allowed(rig, udp, model_path, scene):
    (link, station), label = udp, scene[0]
    settings = {
        "class_codes": {label: 7, f"b.{label}": 9},
        "require": {"b": [label]},
        "timeout": 600,
    }
    service = rig.start_service(
        "", models=dict.fromkeys("ab", str(model_path)), mavlink=link, **settings
    )
    sender, _ = rig.connect_peers()
    assert (station.receive_value("SCN_ALLOW"), station.receive_value("SC02_STAT")) == (0, 4)
    sender.send(build_raw_message(scene[1]))
    station.receive_value("SCN_ALLOW", value=1)
    assert (station.receive_value("SCN_CLASS"), station.receive_value("SC02_CLAS")) == (7, 9)
    assert station.receive_value("SC02_CONF") > 0.5
    assert station.receive_value("SC02_STAT") == 1
    service.stop()
    station.receive_value("SCN_ALLOW", value=0)
    station.receive_value("SC02_STAT", value=4)


@pytest.mark.parametrize("sent_count", range(7, 14))
def test_withdrawal_preempts_queue_at_any_position(sent_count):
    def build_all_groups(is_ok):
        group_names = [["allow"], ["1a", "1b", "1c"], ["2a", "2b", "2c"]]
        return [ValueGroup([(name, is_ok) for name in names], is_ok, "") for names in group_names]

    scheduler = ValueScheduler()
    for _ in range(sent_count):
        scheduler.pop_value(build_all_groups(True), 0)
    sent = [scheduler.pop_value(build_all_groups(False), 0)[1:] for _ in range(20)]
    assert [name for name, _ in sent[:3]] == ["allow", "1a", "2a"]
    assert not any(value for _, value in sent) and len(set(sent)) == 7


def build_groups(*labels):
    """Return one group for each model. A label of None is the status `unknown`."""
    return [
        ValueGroup([(f"{index}{key}", label) for key in "abc"], bool(label), label or "unknown")
        for index, label in enumerate(labels)
    ]


@pytest.mark.parametrize("sent_count", range(9, 18))
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (("coast", "forest", "coast"), [("1a", "forest")]),
        (("forest", "forest", "coast"), [("0a", "forest"), ("1a", "forest")]),
        (("forest", "coast", None), [("2a", None), ("0a", "forest")]),
    ],
)
def test_class_change_is_sent_next_unless_withdrawal_is_due(sent_count, labels, expected):
    scheduler = ValueScheduler()
    for _ in range(sent_count):
        scheduler.pop_value(build_groups("coast", "coast", "coast"), 0)
    sent = [scheduler.pop_value(build_groups(*labels), 0)[1:] for _ in range(27)]
    assert sent[: len(expected)] == expected
    assert set(sent) == {value for group in build_groups(*labels) for value in group.values}


# Literals, because autopilot scripts contain them.
COAST_CODE, FOREST_CODE, BEACH_CODE = 491666, 588564, 609304
COLLIDES_WITH_FOREST = "class1646397"


def test_pinned_code_does_not_change_other_codes(rig, udp, caplog):
    link, station = udp
    mavlink = open_output(rig, link, class_codes={"forest": 1, "forrest": 2})
    for label, code in [("coast", COAST_CODE), ("forest", 1)]:
        mavlink.publish(build_ok_message(label), None)
        station.receive_value("SCN_CLASS", value=code)
    assert "'forrest'" in caplog.text and "'forest'" in caplog.text


def test_class_codes_are_stable_across_reloads(rig, udp):
    link, station = udp
    mavlink = open_output(rig, link, classes=("coast", "forest"))
    mavlink.publish(build_ok_message("forest"), None)
    station.receive_value("SCN_CLASS", value=FOREST_CODE)
    mavlink.set_models(build_mock_models("beach", "city", "water"))
    station.receive_value("SCN_STATUS", value=4)
    assert station.receive_value("SCN_CLASS") == 0
    mavlink.set_models(build_mock_models("beach", "city", "forest"))
    station.receive_value("SCN_CLASS", value=FOREST_CODE)
    mavlink.publish(build_ok_message("beach"), None)
    station.receive_value("SCN_CLASS", value=BEACH_CODE)


@pytest.mark.parametrize(
    ("other_class", "pinned", "expected"),
    [
        (COLLIDES_WITH_FOREST, {}, {}),
        (COLLIDES_WITH_FOREST, {"forest": 1}, {"forest": 1}),
        (COLLIDES_WITH_FOREST, {"forest": FOREST_CODE}, {"forest": FOREST_CODE}),
        ("woods", {"woods": FOREST_CODE}, {"woods": FOREST_CODE}),
    ],
)
def test_class_with_colliding_default_code_has_no_code(other_class, pinned, expected):
    config = load_config(model="unused", class_codes=pinned)
    models = build_mock_models("forest", other_class)
    assert assign_class_codes(config, models) == {"": expected}
    problems = find_code_problems(config, models)
    assert len(problems) == 2 - len(expected)
    assert all(f"default code {FOREST_CODE}" in problem for problem in problems)


def test_class_without_code_is_sent_as_no_signal(rig, udp, caplog):
    link, station = udp
    mavlink = open_output(rig, link, classes=("coast", "forest", COLLIDES_WITH_FOREST))
    mavlink.publish(build_ok_message("coast"), None)
    station.receive_value("SCN_STATUS", value=1)
    mavlink.publish(build_ok_message("forest"), None)
    station.receive_value("SCN_STATUS", value=4)
    assert station.receive_value("SCN_CLASS") == 0
    assert "'forest'" in caplog.text and "class_codes" in caplog.text


def test_receiver_never_holds_ok_without_class(rig, udp):
    link, station = udp
    mavlink, received, states = open_output(rig, link), {}, set()
    for step in range(150):
        if step % 7 == 0:  # 7 is coprime with the 3 values of a cycle
            mavlink.publish(build_ok_message("forest", valid_ms=60_000 * (step % 2)), None)
        value = station.receive_matching("NAMED_VALUE_FLOAT")
        received[value.name] = value.value
        has_class = bool(received.get("SCN_CLASS") and received.get("SCN_CONF"))
        states.add((received.get("SCN_STATUS"), has_class))
    assert {(1, True), (4, False)} <= states and (1, False) not in states


def test_values_are_spaced_and_close_withdraws_label(rig, udp, monkeypatch):
    sent, send = [], common.MAVLink.send

    def record_and_send(mav, message, **options):
        if message.get_type() == "NAMED_VALUE_FLOAT":
            sent.append((time.monotonic(), message.name, message.value))
        send(mav, message, **options)

    monkeypatch.setattr(common.MAVLink, "send", record_and_send)
    mavlink = open_output(rig, udp[0], mavlink_rate=5)
    mavlink.publish(build_ok_message("coast"), None)
    udp[1].receive_value("SCN_STATUS", value=1)
    mavlink.close()
    expected = [("SCN_STATUS", 4), ("SCN_CLASS", 0), ("SCN_CONF", 0)]
    wait_until(lambda: [entry[1:] for entry in sent[-3:]] == expected)
    assert min(after[0] - before[0] for before, after in pairwise(sent)) > 0.015


def test_component_id_is_configurable(rig, udp):
    open_output(rig, udp[0], mavlink_component=192)
    assert udp[1].receive_matching("HEARTBEAT").get_srcComponent() == 192
    with pytest.raises(ScenewiseError, match="mavlink_component"):
        open_output(rig, udp[0], mavlink_component=0)


def test_udp_logs_each_outage_and_resolves_host_again(
    rig, monkeypatch, caplog, short_heartbeat_interval
):
    hosts, port = {}, find_free_port()

    def resolve_host(name):
        if name not in hosts:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return hosts[name]

    monkeypatch.setattr(socket, "gethostbyname", resolve_host)
    monkeypatch.setattr("scenewise.runtime.outputs.mavlink._RECOVERY_TIME_S", 0.2)
    caplog.set_level("INFO", "scenewise")
    open_output(rig, f"udpout:station:{port}")
    wait_until(lambda: "not known" in caplog.text)
    for outage_count, address in enumerate(["127.0.0.1", "127.0.0.2"], 1):
        with closing(mavutil.mavlink_connection(f"udpin:{address}:{port}")) as connection:
            hosts["station"] = address
            GroundStation(connection.recv).receive_matching("HEARTBEAT")
            wait_until(lambda count=outage_count: caplog.text.count(f"{port} is up") == count)
        wait_until(lambda count=outage_count: caplog.text.count("Connection refused") == count)


def test_expired_label_is_withdrawn_and_other_cameras_are_ignored(rig, udp):
    link, station = udp
    mavlink = open_output(rig, link, mavlink_camera="down")
    mavlink.publish(build_ok_message("coast", "down", valid_ms=500), None)
    mavlink.publish(build_ok_message("forest", "front"), None)
    station.receive_value("SCN_CLASS", value=COAST_CODE)
    station.receive_value("SCN_STATUS", value=4)
    assert (station.receive_value("SCN_CLASS"), station.receive_value("SCN_CONF")) == (0, 0)


@pytest.mark.parametrize("settings", [{}, {"source": ("rear=0",)}])
def test_second_camera_without_mavlink_camera_sends_no_signal(
    rig, udp, caplog, short_heartbeat_interval, settings
):
    link, station = udp
    mavlink = open_output(rig, link, **settings)
    mavlink.publish(build_ok_message("coast", "rear"), None)
    mavlink.publish(LabelMessage(camera=None), None)
    station.receive_value("SCN_CLASS", value=COAST_CODE)
    for camera in ("front", "rear") * 2:
        mavlink.publish(build_ok_message("forest", camera), None)
    assert caplog.text.count("--mavlink-camera") == 1
    assert "'rear' and 'front'" in caplog.text
    warning = common.MAV_SEVERITY_WARNING
    station.receive_matching(
        "STATUSTEXT", text="Scene: several cameras, set mavlink_camera", severity=warning
    )
    assert (station.receive_value("SCN_STATUS"), station.receive_value("SCN_CLASS")) == (4, 0)


def test_several_configured_cameras_require_mavlink_camera():
    settings = {"model": "unused", "source": ("rear=0", "front=1")}
    load_config(**settings)
    load_config(**settings, mavlink="/dev/unused", mavlink_camera="front")
    with pytest.raises(ScenewiseError, match=r"'rear', 'front'.*mavlink_camera"):
        load_config(**settings, mavlink="/dev/unused")


def test_long_text_is_truncated_at_character_boundary(rig, udp):
    link, station = udp
    open_output(rig, link, classes=["é" * 40]).publish(build_ok_message("é" * 40), None)
    wait_until(
        lambda: station.receive_matching("STATUSTEXT")._text_raw == ("Scene: " + "é" * 21).encode()
    )


def test_tcp_link_is_retried_and_reopened(rig, caplog, short_heartbeat_interval):
    port = find_free_port()
    open_output(rig, f"tcp:127.0.0.1:{port}")
    wait_until(lambda: f"tcp:127.0.0.1:{port}" in caplog.text)
    with socket.create_server(("127.0.0.1", port)) as server:
        server.settimeout(WAIT_TIMEOUT_S)
        for _ in range(2):
            with server.accept()[0] as connection:
                GroundStation(lambda: connection.recv(4096)).receive_matching("HEARTBEAT")


def test_values_are_written_to_serial_port(rig):
    master_fd, slave_fd = os.openpty()
    rig.callback(os.close, master_fd)
    rig.callback(os.close, slave_fd)
    open_output(rig, f"{os.ttyname(slave_fd)},921600").publish(build_ok_message("forest"), None)
    GroundStation(lambda: os.read(master_fd, 4096)).receive_value("SCN_CLASS", value=FOREST_CODE)


@pytest.mark.parametrize(
    "link", ["udpin:127.0.0.1:1", "127.0.0.1:1", "flight.tlog", "udpout:a..b:1", "tcp:a:0"]
)
def test_invalid_listening_and_file_links_are_rejected(link):
    with pytest.raises(ScenewiseError, match=f"'{link}'.*udpout:HOST:PORT"):
        check_link(link)


def test_output_checks_its_link(rig):
    with pytest.raises(ScenewiseError, match="udpout:HOST:PORT"):
        open_output(rig, f"udpin:127.0.0.1:{find_free_port()}")


def test_serial_port_without_pyserial_raises(rig, monkeypatch):
    monkeypatch.setitem(sys.modules, "serial", None)
    with pytest.raises(ScenewiseError, match=r"serial.*\[mavlink\]"):
        open_output(rig, "/dev/no-such-port")
