"""Runs a provider's session in a child process.

Before ONNX Runtime 1.31, creating a session holds the GIL, for seconds or minutes on a provider
that compiles its graph. In the runtime's own process, a reload would stop the labels for that long.
"""

import logging
import math
import subprocess
import sys
import time
import weakref
from multiprocessing.connection import Connection, Pipe
from threading import Lock, Thread
from typing import Any

import onnxruntime
from numpy.typing import NDArray
from packaging.version import Version

from scenewise.backends.execution_provider import Provider, ProviderError
from scenewise.backends.onnx_session import OnnxSession, TensorSpec
from scenewise.backends.provider_session import GraphFiles, create_session

log = logging.getLogger(__name__)

RESTART_INTERVAL_S = 5.0  # the minimum time from the end of one restart to the start of the next
SESSION_CREATION_HOLDS_GIL = Version(onnxruntime.__version__).release < (1, 31)
# Not multiprocessing.Process: forking is unsafe with threads, and spawning imports __main__ again.
_CHILD_PROGRAM = f"""
import sys
sys.path[:] = sys.argv[2:]
from {__name__} import serve_requests
serve_requests(int(sys.argv[1]))
"""


class SubprocessSession:
    """Runs a graph in a child process. It is called like an `OnnxSession`, and is thread-safe.

    If the child dies, it is restarted in the background. Until it is ready, calls raise
    ProviderError immediately.
    """

    def __init__(self, provider: Provider, files: GraphFiles) -> None:
        self._provider, self._files, self._lock = provider, files, Lock()
        self._child = _ChildProcess(provider, files)
        self._next_restart_s = 0.0
        self.inputs = self._child.inputs

    def __call__(self, batch: NDArray) -> NDArray:
        with self._lock:
            if self._child.stop.alive:
                return self._child.send_request(batch)
            if time.monotonic() >= self._next_restart_s:
                self._next_restart_s = math.inf  # until this restart has finished
                Thread(target=self._restart_child, name="provider restart", daemon=True).start()
        raise ProviderError(f"The process of the provider {self._provider.name} is restarting.")

    def _restart_child(self) -> None:
        try:
            self._child = _ChildProcess(self._provider, self._files)
        except (ProviderError, OSError) as error:
            log.error("%s Trying again in %g s.", error, RESTART_INTERVAL_S)
        self._next_restart_s = time.monotonic() + RESTART_INTERVAL_S


class _ChildProcess:
    """A process that holds one session. It is killed by `stop`, or on garbage collection."""

    def __init__(self, provider: Provider, files: GraphFiles) -> None:
        self._provider_name = provider.name
        self._connection, child_connection = Pipe()
        with child_connection:
            fd = child_connection.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-c", _CHILD_PROGRAM, str(fd), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[fd],
                start_new_session=True,  # so that a terminal's signals reach only the parent
            )
        self.stop = weakref.finalize(self, _stop_process, self.process, self._connection)
        try:
            self.inputs: dict[str, TensorSpec] = self.send_request((provider, files))
        except ProviderError:
            self.stop()
            raise

    def send_request(self, message: object) -> Any:
        """Send `message` and return the reply. Raise ProviderError if the child fails or dies."""
        try:
            self._connection.send(message)
            reply = self._connection.recv()
        except (EOFError, OSError):
            self.stop()
            raise ProviderError(
                f"The process of the provider {self._provider_name} ended with status "
                f"{self.process.returncode}. Check its device and libraries, or leave it out."
            ) from None
        if isinstance(reply, ProviderError):
            raise reply
        return reply


def _stop_process(process: subprocess.Popen, connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()


def serve_requests(fd: int) -> None:
    """Run the child's main loop, until the parent closes the connection or dies.

    The first request has the arguments of `create_session`, and is answered with the graph's
    inputs. Each later request is an input batch, and is answered with the graph's output.
    """
    logging.basicConfig(format="%(message)s")
    session = None
    with Connection(fd) as connection:
        try:
            while True:
                request = connection.recv()
                try:
                    if session:
                        reply: object = session(request)
                    else:
                        session = OnnxSession(create_session(*request))
                        reply = session.inputs
                except Exception as error:  # ONNX Runtime's errors cannot be pickled
                    reply = ProviderError(str(error))
                connection.send(reply)
        except (EOFError, OSError):
            return
