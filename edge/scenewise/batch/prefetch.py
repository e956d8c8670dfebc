"""An ordered parallel map with bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from scenewise.errors import BadFrame

Input = TypeVar("Input")
Output = TypeVar("Output")

WORKER_COUNT = min(4, os.cpu_count() or 1)


def map_with_prefetch(
    function: Callable[[Input], Output], items: Iterable[Input], worker_count: int
) -> Iterator[Output]:
    """Yield `function(item)` for each item in order, computed on `worker_count` threads.

    Unlike `Executor.map`, it reads only `2 * worker_count` items ahead, so memory use does not
    grow with the input. If `items` raises BadFrame, as a truncated video does, the pending
    results are yielded before the error propagates.
    """
    pending: deque[Future[Output]] = deque()
    with ThreadPoolExecutor(worker_count) as pool:
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * worker_count:
                    yield pending.popleft().result()
        except BadFrame:
            yield from (future.result() for future in pending)
            raise
        yield from (future.result() for future in pending)
