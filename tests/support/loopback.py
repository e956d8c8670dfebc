"""Real ZeroMQ peers and processes on loopback, for tests and benchmarks. Every wait times out."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from threading import Thread

import numpy as np
import zmq
from prometheus_client.parser import text_string_to_metric_families

from scenewise.runtime.config import load_config
from scenewise.runtime.service import Service
from scenewise.transport import reconnecting_socket

WAIT_TIMEOUT_S = 30
STARTUP_TIMEOUT_S = 180  # the first process may have to compile the kernels


def find_free_port():
    """Return an unused port below the ephemeral range, so that no outgoing connection takes it."""
    while True:
        port = random.SystemRandom().randrange(12_000, 32_000)
        with socket.socket() as test_socket, suppress(OSError):
            test_socket.bind(("127.0.0.1", port))
            return port


def find_free_endpoint():
    return f"tcp://127.0.0.1:{find_free_port()}"


def wait_until(condition, timeout_s=WAIT_TIMEOUT_S):
    """Call `condition` repeatedly, and return its first truthy result."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"Timed out after {timeout_s} s"
        time.sleep(0.01)
    return value


def shorten_connection_timeouts(monkeypatch):
    """Divide the timeouts of ReconnectingSocket by four, so that the longest is 0.75 s."""
    for name in ("_HANDSHAKE_TIMEOUT_S", "_RECONNECT_DELAY_S", "_MAX_CONNECT_SKEW_S"):
        monkeypatch.setattr(reconnecting_socket, name, getattr(reconnecting_socket, name) / 4)
    for options in (reconnecting_socket._CONNECT_OPTIONS, reconnecting_socket._HEARTBEAT_OPTIONS):
        for name in [name for name in options if name.startswith(("handshake", "heartbeat"))]:
            monkeypatch.setitem(options, name, options[name] // 4)


def build_raw_message(pixels, camera="front", **header):
    """Return the parts of a raw frame message, built without the code under test."""
    header = {"msg": camera, "dtype": "uint8", "shape": pixels.shape} | header
    return [json.dumps(header).encode(), np.ascontiguousarray(pixels).tobytes()]


def build_jpeg_message(data, camera="front", **header):
    """Return the parts of a frame message whose payload is the encoded image `data`."""
    return [json.dumps({"msg": camera} | header).encode(), bytes(data)]


def scrape_metrics(port):
    """Return the runtime's Prometheus metrics as {(name, *label_values): value}."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=WAIT_TIMEOUT_S)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


class LabelReader:
    """A plain SUB socket that returns label messages as dicts."""

    def __init__(self, context, endpoint, topic=b""):
        self.socket = context.socket(zmq.SUB)
        self.socket.subscribe(topic)
        self.socket.connect(endpoint)
        self.topic = None  # of the last message received

    def receive_matching(self, timeout_s=WAIT_TIMEOUT_S, **expected):
        """Return the next message that has the `expected` values, skipping any others."""
        for message in self._receive_messages(timeout_s):
            if expected.items() <= message.items():
                return message
        raise AssertionError(f"No message with {expected} in {timeout_s} s")

    def collect_for(self, duration_s):
        """Return all messages that arrive within `duration_s`."""
        return list(self._receive_messages(duration_s))

    def _receive_messages(self, duration_s):
        deadline_s = time.monotonic() + duration_s
        while self.socket.poll(max(0, deadline_s - time.monotonic()) * 1000):
            self.topic, body = self.socket.recv_multipart()
            yield json.loads(body)


class Publisher:
    """A plain XPUB socket, which can wait for subscribers."""

    def __init__(self, context, endpoint):
        self.socket = context.socket(zmq.XPUB)
        self.socket.xpub_verbose = True
        self.socket.bind(endpoint)
        self.send = self.socket.send_multipart

    def wait_for_subscriber(self, timeout_s=WAIT_TIMEOUT_S):
        """Wait for the next subscription, and return self."""
        while self.socket.poll(timeout_s * 1000):
            if self.socket.recv().startswith(b"\x01"):
                return self
        raise AssertionError(f"No subscriber in {timeout_s} s")


class ChildProcess:
    """A subprocess whose output goes to files in `directory`, so that it never blocks on a pipe."""

    def __init__(self, arguments, directory, **options):
        self._stdout_fd, self._stderr_fd = (tempfile.mkstemp(dir=directory)[0] for _ in range(2))
        self.popen = subprocess.Popen(
            [str(argument) for argument in arguments],
            stdin=subprocess.DEVNULL,
            stdout=self._stdout_fd,
            stderr=self._stderr_fd,
            **options,
        )
        self.pid, self.signal = self.popen.pid, self.popen.send_signal

    @property
    def stdout(self):
        return os.pread(self._stdout_fd, 2**26, 0).decode(errors="replace")

    @property
    def stderr(self):
        return os.pread(self._stderr_fd, 2**26, 0).decode(errors="replace")

    def wait_for_stderr(self, text):
        """Wait until stderr contains `text`, and return self. Fail if the process exits first."""
        wait_until(lambda: text in self.stderr or self.popen.poll() is not None, STARTUP_TIMEOUT_S)
        assert text in self.stderr, self.stderr
        return self

    def wait(self):
        """Return the exit code."""
        return self.popen.wait(STARTUP_TIMEOUT_S)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.popen.wait()

    def close(self):
        self.popen.terminate()  # so that it stops its children, and saves its coverage data
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(5)
        self.kill()
        os.close(self._stdout_fd)
        os.close(self._stderr_fd)


class TcpRelay:
    """A TCP proxy for the loopback port of `target`, which can simulate a peer's power cut.

    While `blackhole_new_connections` is set, it accepts connections but forwards nothing.
    """

    def __init__(self, target):
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self.endpoint = f"tcp://127.0.0.1:{self.port}"
        self._sockets, self._blackholed = [], set()
        self.blackhole_new_connections = False
        Thread(target=self._accept_connections, daemon=True).start()

    def blackhole_connections(self):
        """Stop forwarding on every open connection, without closing it."""
        self._blackholed.update(self._sockets)

    def close(self):
        for open_socket in (self._server, *self._sockets):
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
            open_socket.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client = self._server.accept()[0]
                if self.blackhole_new_connections:
                    self._sockets.append(client)
                    continue
                try:
                    upstream = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                self._sockets += [client, upstream]
                for direction in ((client, upstream), (upstream, client)):
                    Thread(target=self._forward_data, args=direction, daemon=True).start()

    def _forward_data(self, source, destination):
        with suppress(OSError):
            while (data := source.recv(2**16)) and source not in self._blackholed:
                destination.sendall(data)
            if source not in self._blackholed:
                destination.shutdown(socket.SHUT_RDWR)


class LoopbackHarness(ExitStack):
    """Starts runtimes and their peers on free loopback ports, and stops them all on exit."""

    def __init__(self):
        super().__init__()
        self.frames_endpoint, self.labels_endpoint = find_free_endpoint(), find_free_endpoint()
        self.context = zmq.Context()
        self.context.linger = 0
        self.callback(self.context.destroy)
        self._log_directory = self.enter_context(tempfile.TemporaryDirectory())

    def start_service(self, model_path, **settings):
        """Run a Service on a thread of this process, which is much faster than `start_runtime`."""
        endpoints = {"frames": [self.frames_endpoint], "labels": self.labels_endpoint}
        service = Service(load_config(**{"model": str(model_path)} | endpoints | settings))
        thread = Thread(target=service.run, daemon=True)
        thread.start()
        self.callback(thread.join, WAIT_TIMEOUT_S)
        self.callback(service.stop)
        return service

    def start_runtime(self, model_path, *flags, **options):
        """Start `scenewise run` as a ChildProcess."""
        endpoints = ["--frames", self.frames_endpoint, "--labels", self.labels_endpoint]
        return self.start_cli("run", model_path, *endpoints, *flags, **options)

    def start_cli(self, *arguments, **options):
        """Start `scenewise ARGUMENTS...` as a ChildProcess."""
        return self.start_process(sys.executable, "-m", "scenewise", *arguments, **options)

    def start_cli_with_short_timeouts(self, *arguments):
        """As `start_cli`, but a live source times out after 1 s and is reopened after 0.1 s."""
        code = (
            "from scenewise.sources import live; live.READ_TIMEOUT_S = 1; "
            "live._RETRY_INTERVAL_S = 0.1; "
            "import runpy; runpy.run_module('scenewise', run_name='__main__')"
        )
        return self.start_process(sys.executable, "-c", code, *arguments)

    def start_process(self, *arguments, **options):
        """Start a ChildProcess. `options` go to `subprocess.Popen`."""
        return self.close_on_exit(ChildProcess(arguments, self._log_directory, **options))

    def connect_reader(self, topic=b"", endpoint=None):
        """Return a LabelReader, by default on `labels_endpoint`."""
        return LabelReader(self.context, endpoint or self.labels_endpoint, topic)

    def bind_publisher(self, endpoint=None):
        """Return a Publisher, by default on `frames_endpoint`."""
        publisher = Publisher(self.context, endpoint or self.frames_endpoint)
        self.close_on_exit(publisher.socket)  # garbage collection would drop its unsent messages
        return publisher

    def connect_peers(self):
        """Return a frame Publisher and a LabelReader, once both are connected to the runtime."""
        sender = self.bind_publisher().wait_for_subscriber(STARTUP_TIMEOUT_S)
        reader = self.connect_reader()
        reader.receive_matching()
        return sender, reader

    def close_on_exit(self, resource):
        """Return `resource`, and call its `close` method when the harness exits."""
        self.callback(resource.close)
        return resource
