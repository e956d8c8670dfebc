"""The thread that runs keyframe forward passes, so that they block no camera."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread


class BackgroundWorker:
    """Runs functions in order on a daemon thread, and calls `on_done` after each.

    A ThreadPoolExecutor would block the process's exit if a provider hung in its driver.
    """

    def __init__(self, on_done: Callable[[], None]) -> None:
        self._on_done = on_done
        self._queue: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        Thread(target=self._process_queue, name="networks", daemon=True).start()

    def submit(self, function: Callable[[], None]) -> "Future[None]":
        """Queue `function`, and return the future that receives its completion or exception."""
        future: Future[None] = Future()
        self._queue.put((function, future))
        return future

    def close(self) -> None:
        """End the thread after the queued functions, without waiting for it."""
        self._queue.put(None)

    def _process_queue(self) -> None:
        for function, future in iter(self._queue.get, None):
            try:
                function()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
            self._on_done()
