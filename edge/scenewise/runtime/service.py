"""The runtime's main loop. It does the I/O, and CameraManager decides what to publish."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from itertools import count
from typing import TYPE_CHECKING

import zmq

from scenewise.common.model_names import format_model_ids
from scenewise.diagnostics.claims import list_limitations
from scenewise.diagnostics.sharing_report import log_shared_stages
from scenewise.runtime.camera import Publication, Timeouts
from scenewise.runtime.camera_manager import CameraManager
from scenewise.runtime.config import Config, list_missing_model_warnings
from scenewise.runtime.inputs import FrameInputs
from scenewise.runtime.loader import load_models_async
from scenewise.runtime.outputs import open_outputs
from scenewise.runtime.outputs.systemd import SystemdNotifier
from scenewise.runtime.worker import BackgroundWorker
from scenewise.sources.factory import Source, open_source
from scenewise.sources.playback import play_sources_in_background
from scenewise.transport.frame_message import FrameMessage
from scenewise.transport.label_message import LabelMessage, encode_topic
from scenewise.transport.socket_factory import SocketFactory
from scenewise.transport.stall_detector import StallDetector

if TYPE_CHECKING:
    from scenewise.inference.model_set import ModelSet

log = logging.getLogger(__name__)

_MAINTENANCE_INTERVAL_NS = 100_000_000
_MAX_POLL_TIMEOUT_MS = 250
_LINGER_MS = 200  # for the final `no_signal` messages to be sent
_SNDMORE = int(zmq.SNDMORE)
_SUBSCRIBE_PREFIX = b"\x01"  # of an XPUB subscription message; the topic follows


class Service:
    """The runtime. `stop` and `reload` are safe to call from signal handlers and other threads."""

    def __init__(self, config: Config) -> None:
        self._config, self._timeouts = config, Timeouts.from_config(config)
        self._stop_requested = self._reload_requested = False
        self._pending_reload: Future[ModelSet] | None = None
        self._wake: Callable[[], None] = lambda: None  # until the inputs are open

    def stop(self) -> None:
        """Make `run` publish `no_signal` for every camera and return."""
        self._stop_requested = True
        self._wake()

    def reload(self) -> None:
        """Reload the model files in the background. If that fails, the old models stay in use."""
        self._reload_requested = True

    def run(self) -> None:
        """Label frames until `stop` is called."""
        with ExitStack() as stack:
            if self._start(stack):
                self._run_loop()
                self._systemd.notify(b"STOPPING=1")
                for publication in self._manager.build_shutdown_messages():
                    self._publish(publication)

    def _start(self, stack: ExitStack) -> bool:
        """Load the models and open all I/O on `stack`. Return False if stopped while loading."""
        config, sources = self._config, self._open_sources()
        factory = stack.enter_context(closing(SocketFactory(config.keys, config.insecure)))
        # XPUB is a PUB socket that also receives a message for each new subscriber.
        self._label_socket = factory.bind(
            zmq.XPUB, config.labels, xpub_verbose=True, maxmsgsize=4096, linger=_LINGER_MS
        )
        if not (models := self._load_initial_models()):
            return False
        worker = stack.enter_context(closing(BackgroundWorker(lambda: self._wake())))
        self._manager = CameraManager(models, config, worker)
        self._outputs = open_outputs(config, self._manager, stack)
        self._inputs = FrameInputs(
            factory, config.frames, config.listen, config.plain_frames, self._manager.reject_frame
        )
        stack.callback(self._inputs.close)
        self._wake = self._inputs.wake
        stack.enter_context(play_sources_in_background(sources, self._inputs.put))
        self._systemd = stack.enter_context(closing(SystemdNotifier()))
        self._systemd.notify(b"READY=1")
        self._log_model_diagnostics(models)
        inputs = ", ".join([*config.frames, *filter(None, [config.listen]), *sources])
        model_ids = format_model_ids(models)
        log.info("Ready: model %s, frames from %s, labels on %s", model_ids, inputs, config.labels)
        return True

    def _open_sources(self) -> dict[str, Source]:
        """Return the source of each camera that has one, by camera name."""
        config, delay_s = self._config, self._timeouts.late_ns / 1e9
        cameras = {name: config.get_camera_config(name) for name in config.cameras}
        return {
            name: open_source(camera.source, config.loop, max_delay_s=delay_s, topic=camera.topic)
            for name, camera in cameras.items()
            if camera.source
        }

    def _log_model_diagnostics(self, models: "ModelSet") -> None:
        log_shared_stages(models, self._config.get_pipeline_settings(None))
        for warning in (*list_missing_model_warnings(self._config), *list_limitations(models)):
            log.warning("%s", warning)

    def _load_initial_models(self) -> "ModelSet | None":
        """Return the models, or None if `stop` is called while they are loading."""
        future = load_models_async(self._config)
        for poll_index in count():
            if wait([future], timeout=0.1).done or self._stop_requested:
                break
            if poll_index == 30:
                log.info("Loading the model. A first start also compiles, for up to a few minutes.")
        return None if self._stop_requested else future.result()

    def _run_loop(self) -> None:
        poller = zmq.Poller()
        poller.register(self._label_socket, zmq.POLLIN)
        self._inputs.register(poller)
        stall_detector = StallDetector(self._timeouts.timeout_ns, time.monotonic_ns())
        next_maintenance_ns = 0
        while not self._stop_requested:
            idle_ms = self._manager.get_idle_time_ns() // 1_000_000 + 1
            ready = dict(poller.poll(min(idle_ms, _MAX_POLL_TIMEOUT_MS)))
            for publication in self._manager.step(self._receive_frames(ready, stall_detector)):
                self._publish(publication)
            if self._label_socket in ready:
                self._resend_latest(self._label_socket.recv_multipart()[0])
            if (now_ns := time.monotonic_ns()) >= next_maintenance_ns:
                next_maintenance_ns = now_ns + _MAINTENANCE_INTERVAL_NS
                self._inputs.maintain()
                self._poll_reload()
                if not self._manager.is_stuck:
                    self._systemd.notify_watchdog()

    def _receive_frames(
        self, ready: dict[object, int], stall_detector: StallDetector
    ) -> dict[str, list[FrameMessage]]:
        """Return the queued frames by camera. Just after a stall they are stale, and dropped."""
        frames = self._inputs.drain(ready)
        if stall_detector.record_poll(time.monotonic_ns()):
            self._inputs.reconnect()  # a sender's queue may be far longer than ours
        if not stall_detector.is_catching_up:
            return frames
        self._manager.drop_frames(frames)
        return {}

    def _publish(self, publication: Publication) -> None:
        self._send_to_subscribers(publication.message)
        for output in self._outputs:
            output.publish(*publication)

    def _send_to_subscribers(self, message: LabelMessage) -> None:
        self._label_socket.send(encode_topic(message.camera), _SNDMORE)
        self._label_socket.send(message.to_json().encode())

    def _resend_latest(self, subscription: bytes) -> None:
        """Resend the unexpired messages that match a new subscriber's topic."""
        if subscription.startswith(_SUBSCRIBE_PREFIX):
            for message in self._manager.repeat_latest_messages():
                if encode_topic(message.camera).startswith(subscription[1:]):
                    self._send_to_subscribers(message)

    def _poll_reload(self) -> None:
        """Apply the result of a finished reload, and start a reload if one was requested."""
        if self._pending_reload and self._pending_reload.done():
            if error := self._pending_reload.exception():
                model_ids = format_model_ids(self._manager.models)
                log.error("Model %s stays in use. %s", model_ids, error)
            else:
                self._manager.set_models(models := self._pending_reload.result())
                for output in self._outputs:
                    output.set_models(models)
                self._log_model_diagnostics(models)
                log.info("Model %s is now in use.", format_model_ids(models))
            self._pending_reload = None
        if self._reload_requested and not self._pending_reload:
            self._reload_requested = False
            self._pending_reload = load_models_async(self._config)
