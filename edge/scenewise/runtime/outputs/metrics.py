"""Serves Prometheus metrics, which are read from the cameras' counters at each scrape."""

from collections.abc import Iterator
from threading import Thread
from time import monotonic_ns
from typing import get_args

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from scenewise.decision.results import Status
from scenewise.errors import ScenewiseError
from scenewise.runtime.camera_manager import CameraManager
from scenewise.transport.frame_message import FrameMessage
from scenewise.transport.label_message import LabelMessage
from scenewise.transport.socket_factory import is_loopback

_LATENCY_BUCKETS_S = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


def parse_address(address: str, insecure: bool) -> tuple[str, int]:
    """Return the host and port of [HOST:]PORT. Only loopback is accepted, unless `insecure`."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ScenewiseError(f"Cannot serve metrics on {address!r}. Write PORT or HOST:PORT.")
    if not (insecure or is_loopback(f"{host}:{port}")):
        raise ScenewiseError(
            f"Metrics on {address} would be open to other machines, and keys do not cover "
            "HTTP. Use 127.0.0.1, or pass --insecure to allow any client."
        )
    return host, int(port)


def build_bind_error(address: str, error: OSError) -> ScenewiseError:
    """Return the error to raise when binding the metrics `address` fails."""
    return ScenewiseError(
        f"Cannot serve metrics on {address}: {error.strerror}. Choose another address."
    )


class MetricsOutput(Collector):
    """An `Output` that serves metrics over HTTP on `address`."""

    def __init__(self, address: str, insecure: bool, manager: CameraManager) -> None:
        host, port = parse_address(address, insecure)
        self._manager = manager
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._latency = Histogram(
            "scenewise_latency_seconds",
            "From a frame's arrival to its label's publication.",
            buckets=_LATENCY_BUCKETS_S,
            registry=registry,
        )
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise build_bind_error(address, error) from None

    def set_models(self, models: object) -> None:
        """Do nothing, because `collect` reads the current models."""

    def publish(self, message: LabelMessage, frame: FrameMessage | None) -> None:
        """Add the message's latency to the histogram."""
        if message.latency_ms is not None:
            self._latency.observe(message.latency_ms / 1000)

    def close(self) -> None:
        def stop_server() -> None:
            self._server.shutdown()  # takes up to half a second
            self._server.server_close()

        Thread(target=stop_server, daemon=True).start()

    def collect(self) -> Iterator[Metric]:
        """Yield the current metrics. The HTTP server's thread calls this for each scrape."""
        manager = self._manager
        info = InfoMetricFamily("scenewise_model", "The models in use.")
        for name, model in manager.models.items():
            info.add_metric([], {"id": model.id} | ({"name": name} if name else {}))
        yield info
        bad_frame_count = manager.bad_frame_count
        yield CounterMetricFamily("scenewise_bad_frames", "Frames refused.", bad_frame_count)
        frames = CounterMetricFamily("scenewise_frames", "Frames labelled.", labels=["camera"])
        dropped = CounterMetricFamily(
            "scenewise_dropped_frames", "Good frames left unlabelled.", labels=["camera"]
        )
        camera_status = GaugeMetricFamily(
            "scenewise_status", "1 for each camera's present status.", labels=["camera", "status"]
        )
        model_status = GaugeMetricFamily(
            "scenewise_model_status",
            "1 for each named model's present status.",
            labels=["camera", "model", "status"],
        )
        allowed = GaugeMetricFamily(
            "scenewise_allowed", "1 while the requirements are met.", labels=["camera"]
        )
        for camera in list(manager.cameras.values()):  # a copy, since the main loop may add one
            name, latest = camera.name, manager.latest_messages.get(camera.name, LabelMessage())
            frames.add_metric([name], camera.labelled_count)
            dropped.add_metric([name], camera.dropped_count)
            for status in get_args(Status):
                camera_status.add_metric([name, status], status == latest.status)
                for model_name, result in (latest.labels or {}).items():
                    model_status.add_metric([name, model_name, status], status == result.status)
            if latest.allowed is not None:  # the message expires if the main loop hangs
                allowed.add_metric([name], latest.allowed and latest.expires_ns > monotonic_ns())
        yield from (frames, dropped, camera_status)
        yield from (family for family in (model_status, allowed) if family.samples)
