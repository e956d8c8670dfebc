"""The MPI check of `scenewise doctor`: it starts a real job of two ranks, as training would."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

from scenewise.doctor import CheckWarning
from scenewise.errors import ScenewiseError

_TIMEOUT_S = 60
_SUCCESS_PREFIX = "joined by "
# Open MPI 4 and 5 otherwise refuse two ranks on one core.
_OVERSUBSCRIBE_VARIABLES = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def check_mpi() -> str:
    """Return a description of the working MPI setup. Raise CheckWarning if it cannot be tested."""
    if not find_spec("mpi4py"):
        return 'not needed to run models; training needs `pip install ".[train]"`'
    if not (mpirun := shutil.which("mpirun")):
        raise CheckWarning(
            "No mpirun is on PATH, so training has one process. For more, load the cluster's MPI "
            'module, or run `pip install ".[mpich]"` and activate that environment.'
        )
    process = subprocess.Popen(
        [mpirun, "-n", "2", sys.executable, "-m", __name__],
        env=_OVERSUBSCRIBE_VARIABLES | dict(os.environ),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    try:
        output = process.communicate(timeout=_TIMEOUT_S)[0]
    except subprocess.TimeoutExpired:
        process.terminate()  # SIGKILL would leave the launcher's ranks running
        output = f"Timed out after {_TIMEOUT_S} s. Check that the local hostname resolves."
    for line in output.splitlines():
        if line.startswith(_SUCCESS_PREFIX):
            return f"{mpirun} started 2 ranks, {line}"
    if "run as root" in output:
        raise CheckWarning(f"{mpirun} refuses root, so it is unchecked. Train as an ordinary user.")
    # Open MPI encloses each message in lines of dashes. Keep the first message.
    cause = " ".join(output.strip("-\n").partition("\n---")[0].split())
    raise ScenewiseError(f"{mpirun} could not start 2 ranks. {cause}")


def _run_rank() -> None:
    """Join the test job, and print the MPI library on rank 0 if both ranks are present."""
    from scenewise_trainer.mpi.cluster import get_library_version, join_job

    try:
        with join_job() as cluster:
            if cluster.allgather(cluster.rank) != [0, 1]:
                sys.exit("The ranks did not connect. Use the mpirun of MPICH or Open MPI.")
            cluster.run_on_root(lambda: print(_SUCCESS_PREFIX + get_library_version()))
    except ScenewiseError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _run_rank()
