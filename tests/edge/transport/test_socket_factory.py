import re
import socket
from contextlib import closing

import pytest
import zmq

import scenewise
from scenewise.errors import ScenewiseError
from scenewise.transport import reconnecting_socket
from scenewise.transport.keys import generate_keys
from scenewise.transport.socket_factory import EndpointInUseError, SocketFactory, is_loopback
from tests.support.cli import run_cli
from tests.support.loopback import (
    build_raw_message,
    find_free_endpoint,
    find_free_port,
    wait_until,
)


@pytest.fixture
def key_root(tmp_path):
    """Key directories for vehicle, laptop and lost, at a path with glob characters."""
    root = tmp_path / "keys [é]"
    assert run_cli("keys", root, "--client", "laptop", "--client", "lost").exit_code == 0
    return root


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]"])
def test_binding_beyond_loopback_requires_keys(factory, host):
    with pytest.raises(ScenewiseError, match=rf"{re.escape(host)}.*--keys.*--insecure"):
        factory.bind(zmq.PUB, f"tcp://{host}:{find_free_port()}")


def test_plain_socket_cannot_bind_beyond_loopback_even_with_keys(key_root):
    with (
        closing(SocketFactory(key_root / "vehicle")) as factory,
        pytest.raises(ScenewiseError, match="--insecure"),
    ):
        factory.bind(zmq.REP, f"tcp://*:{find_free_port()}", plain=True)


def test_keys_or_insecure_allow_binding_beyond_loopback(key_root, monkeypatch):
    monkeypatch.setattr("scenewise.transport.socket_factory.is_loopback", lambda address: False)
    endpoint = find_free_endpoint()
    for factory in (SocketFactory(key_root / "vehicle"), SocketFactory(insecure=True)):
        with closing(factory):
            assert factory.bind(zmq.PUB, endpoint).last_endpoint == endpoint.encode()


def test_is_loopback_parses_address_rather_than_prefix():
    assert all(map(is_loopback, ["127.0.0.1:1", "127.8.8.8:1", "localhost:1", "[::1]:1"]))
    assert not any(map(is_loopback, ["127.0.0.1.example:1", "localhost.example:1", "eth0:1"]))


@pytest.mark.parametrize(
    "template", ["{port}", "127.0.0.1:{port}", "tcp://127.0.0.1", "tcp://127.0.0.1:99999"]
)
def test_invalid_endpoint_error_shows_syntax(template):
    endpoint = template.format(port=find_free_port())
    with pytest.raises(ScenewiseError, match=f"'{endpoint}'.*tcp://HOST:PORT"):
        scenewise.subscribe(endpoint)


def test_binding_endpoint_in_use_raises(factory, tmp_path):
    for endpoint in (f"tcp://localhost:{find_free_port()}", f"ipc://{tmp_path}/s"):
        with factory.bind(zmq.PUB, endpoint), pytest.raises(EndpointInUseError):
            factory.bind(zmq.PUB, endpoint)


@pytest.mark.parametrize(
    ("socket_type", "flag"), [(zmq.ROUTER, "--listen"), (zmq.XPUB, "--labels")]
)
def test_bind_error_says_which_side_binds(factory, tmp_path, socket_type, flag):
    with factory.bind(zmq.PUB, used_endpoint := find_free_endpoint()):
        for endpoint in (used_endpoint, f"ipc://{tmp_path}/missing/s"):
            with pytest.raises(ScenewiseError, match=f"{re.escape(endpoint)}.*binds {flag}"):
                factory.bind(socket_type, endpoint)


def test_binding_in_missing_directory_raises(factory, tmp_path):
    with pytest.raises(ScenewiseError, match=r"missing/s.*writable directory"):
        factory.bind(zmq.PUB, f"ipc://{tmp_path}/missing/s")


def test_stale_ipc_socket_is_reused_but_regular_file_is_preserved(factory, tmp_path):
    with socket.socket(socket.AF_UNIX) as stale_socket:
        stale_socket.bind(str(tmp_path / "s"))
    factory.bind(zmq.PUB, f"ipc://{tmp_path}/s")
    (file_path := tmp_path / "notes").write_text("content")
    with pytest.raises(ScenewiseError, match=re.escape(str(file_path))):
        factory.bind(zmq.PUB, f"ipc://{file_path}")
    assert file_path.read_text() == "content"


def test_only_authorized_clients_receive_labels(rig, model_path, scene, key_root, caplog):
    (key_root / "vehicle/clients/lost.key").unlink()
    rig.start_service(model_path, keys=str(key_root / "vehicle"), plain_frames=True, timeout=600)
    rig.bind_publisher().wait_for_subscriber().send(build_raw_message(scene[1]))
    keyless = rig.connect_reader()
    revoked = rig.enter_context(scenewise.subscribe(rig.labels_endpoint, keys=key_root / "lost"))
    laptop = rig.enter_context(scenewise.subscribe(rig.labels_endpoint, keys=key_root / "laptop"))
    wait_until(lambda: next(laptop).label == scene[0])
    wait_until(lambda: reconnecting_socket._REFUSED_ERROR in caplog.text)
    assert next(revoked).reason == "expired"
    assert keyless.collect_for(0.1) == []


def test_secret_keys_are_private_and_never_replaced(key_root):
    secret_path = key_root / "vehicle/own.key_secret"
    original = secret_path.read_bytes()
    assert generate_keys(key_root, ["laptop", "phone"]) == [key_root / "phone"]
    assert secret_path.read_bytes() == original
    assert not secret_path.stat().st_mode & 0o077
    server_key = (key_root / "laptop/server.key").read_bytes()
    assert (key_root / "phone/server.key").read_bytes() == server_key


def test_keys_command_reports_when_nothing_is_created(key_root):
    result = run_cli("keys", key_root, "--client", "laptop")
    assert result.exit_code == 0 and "already" in result.stdout


def test_invalid_client_name_raises(key_root):
    with pytest.raises(ScenewiseError, match=r"'\.\./up'"):
        generate_keys(key_root, ["../up"])


def test_key_root_is_rejected_as_key_directory(key_root):
    with pytest.raises(ScenewiseError, match=r"own\.key_secret.*keys/vehicle"):
        SocketFactory(key_root)


def test_client_keys_cannot_bind(key_root):
    with (
        closing(SocketFactory(key_root / "laptop")) as factory,
        pytest.raises(ScenewiseError, match="vehicle"),
    ):
        factory.bind(zmq.PUB, find_free_endpoint())


@pytest.mark.parametrize(
    ("file_name", "content"), [("server.key", 'public-key = "short"'), ("own.key_secret", "")]
)
def test_corrupted_key_file_is_named(key_root, file_name, content):
    (key_root / "lost" / file_name).write_text(content)
    with pytest.raises(ScenewiseError, match=f"lost/{file_name}.*corrupted"):
        SocketFactory(key_root / "lost")


def test_secret_key_file_without_secret_is_named(key_root):
    (key_root / "lost/own.key_secret").write_bytes((key_root / "lost/server.key").read_bytes())
    with pytest.raises(ScenewiseError, match=r"lost/own\.key_secret.*secret key"):
        SocketFactory(key_root / "lost")
