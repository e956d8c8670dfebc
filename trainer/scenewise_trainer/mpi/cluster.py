"""Collective operations over the ranks of an MPI job. Only this module imports mpi4py."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import cv2
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from scenewise.errors import ScenewiseError
from scenewise_trainer.mpi.launcher import Launcher, find_launcher

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")
R = TypeVar("R")


class CollectiveError(ScenewiseError):
    """An error that every rank raises at the same point, so that the job can exit cleanly."""


class Cluster:
    """The ranks of a job. Without a communicator it is one process, and needs no MPI library.

    Every rank must call the collective methods in the same order.
    """

    def __init__(self, communicator: "Intracomm | None" = None) -> None:
        self._comm = communicator
        self.rank: int = communicator.Get_rank() if communicator else 0
        self.size: int = communicator.Get_size() if communicator else 1

    def allgather(self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order, on every rank."""
        self._wait_for_all_ranks()
        return self._comm.allgather(value) if self._comm else [value]

    def gather_to(self, rank: int, value: T) -> list[T] | None:
        """Return the `value` of every rank on `rank`, and None on the other ranks."""
        self._wait_for_all_ranks()
        return self._comm.gather(value, root=rank) if self._comm else [value]

    def allreduce_sum(self, *arrays: NDArray) -> None:
        """Replace each contiguous array, in place, with its sum over the ranks."""
        if not self._comm:
            return
        self._wait_for_all_ranks()
        for array in arrays:
            send_buffer = array.copy()
            request = self._comm.Iallreduce(send_buffer, array)
            while not request.Test():
                os.sched_yield()

    def _wait_for_all_ranks(self) -> None:
        """Sleep at a barrier. MPI would busy-wait, which starves a rank that shares the core."""
        if self._comm:
            request = self._comm.Ibarrier()
            while not request.Test():
                time.sleep(0.0005)

    def get_owner_rank(self, index: int) -> int:
        """Return the rank on which `map` processes the item at `index`."""
        return index % self.size

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Return `function(item)` for all `items`, in order, on every rank.

        Items are distributed round-robin. A ScenewiseError on any rank is raised on all of them, as
        a CollectiveError.
        """
        try:
            results, message = [function(item) for item in items[self.rank :: self.size]], None
        except ScenewiseError as error:
            results, message = [], str(error)
        results_by_rank, messages = zip(*self.allgather((results, message)), strict=True)
        for message in messages:
            if message is not None:
                raise CollectiveError(message)
        return [results_by_rank[self.get_owner_rank(i)][i // self.size] for i in range(len(items))]

    def run_on_root(self, function: Callable[[], R]) -> R:
        """Call `function` on rank 0 only, and return its result on every rank."""
        return self.map(lambda _: function(), [None])[0]


@contextmanager
def join_job() -> Iterator[Cluster]:
    """Yield the cluster of the launcher's job, or a single process if there is no launcher.

    An exception on any rank ends all ranks. Only rank 0 logs below the WARNING level.
    """
    launcher = find_launcher()
    communicator = _initialize_mpi(launcher) if launcher else None
    cluster = Cluster(communicator)
    if cluster.rank:
        logging.disable(logging.INFO)
    cv2.setNumThreads(1)  # otherwise every rank would start a thread for each core
    try:
        with threadpool_limits(1):
            yield cluster
    except CollectiveError:
        if cluster.rank:
            # After a nonzero exit, the launcher may kill rank 0 before it prints the error.
            raise SystemExit(0) from None
        raise
    except BaseException as error:
        if not communicator or cluster.size == 1:
            raise
        if not isinstance(error, ScenewiseError | OSError | KeyboardInterrupt):
            traceback.print_exc()
        print(f"scenewise: rank {cluster.rank} failed: {error}", file=sys.stderr, flush=True)
        communicator.Abort(1)


def get_library_version() -> str:
    """Return the name and version of the loaded MPI library, such as "MPICH 4.3.0"."""
    from mpi4py import MPI

    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def _initialize_mpi(launcher: Launcher) -> "Intracomm":
    """Return COMM_WORLD. Raise if the MPI library is missing or does not match `launcher`."""
    if launcher.abi:
        os.environ.setdefault("MPI4PY_MPIABI", launcher.abi)  # or it may load the `mpich` wheel
    try:
        import mpi4py

        # Initializing the wrong library aborts or hangs, so check its vendor first.
        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ScenewiseError(
            f"{launcher.name} started this job, but its MPI library was not found. Load the "
            'cluster\'s MPI module, or run `pip install ".[train,mpich]"` and use its mpirun.'
        ) from error
    if launcher.can_start(MPI.get_vendor()[0]):
        if not MPI.Is_initialized():
            MPI.Init_thread(MPI.THREAD_FUNNELED)
        if launcher.size in (None, MPI.COMM_WORLD.Get_size()):
            return MPI.COMM_WORLD
    if launcher.rank:
        raise SystemExit(0)  # as in `join_job`, only rank 0 reports the error
    raise ScenewiseError(
        f"The launcher and the MPI library do not match: {launcher.name} started this job, but "
        f"{get_library_version()} cannot connect its ranks. Start it with that library's own "
        "mpirun; `scenewise doctor` tests the one on PATH."
    )
