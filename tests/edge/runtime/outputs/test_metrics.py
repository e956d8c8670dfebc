import socket
import sys

import pytest

from scenewise.errors import ScenewiseError
from scenewise.runtime.config import load_config
from scenewise.runtime.service import Service
from tests.support.loopback import build_raw_message, find_free_port, scrape_metrics, wait_until


def test_counters_latency_and_status_are_served(rig, model_path, scene):
    port, camera = find_free_port(), 'a"b\n} 1'
    rig.start_service(model_path, metrics=str(port), timeout=600, rate=0.01)
    sender, reader = rig.connect_peers()
    rig.close_on_exit(socket.create_connection(("127.0.0.1", port)))  # a scraper that hangs
    sender.send([b"garbage"])
    for _ in range(5):
        sender.send(build_raw_message(scene[1], camera))
    reader.receive_matching(camera=camera)
    wait_until(lambda: scrape_metrics(port)["scenewise_dropped_frames_total", camera] == 4)
    values = scrape_metrics(port)
    assert values["scenewise_frames_total", camera] == 1
    assert values["scenewise_bad_frames_total",] == 1
    assert values["scenewise_latency_seconds_count",] == 1
    assert values["scenewise_status", camera, "ok"] == 1
    assert values["scenewise_status", camera, "no_signal"] == 0


def run_service(rig, model_path, metrics):
    settings = {"frames": [rig.frames_endpoint], "labels": rig.labels_endpoint, "metrics": metrics}
    Service(load_config(model=str(model_path), **settings)).run()


def test_binding_beyond_loopback_requires_insecure(rig, model_path):
    with pytest.raises(ScenewiseError, match="--insecure"):
        run_service(rig, model_path, f"0.0.0.0:{find_free_port()}")


def test_missing_extra_is_named(rig, model_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "scenewise.runtime.outputs.metrics", raising=False)
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ScenewiseError, match=r'pip install "\.\[metrics\]"'):
        run_service(rig, model_path, str(find_free_port()))


def test_port_in_use_raises(rig, model_path):
    used_port = rig.close_on_exit(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    with pytest.raises(ScenewiseError, match=f"{used_port}.*in use"):
        run_service(rig, model_path, str(used_port))
