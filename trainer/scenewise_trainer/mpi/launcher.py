"""Detects the MPI launcher that started this process, from its environment variables."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Launcher:
    name: str
    rank: int
    size: int | None  # a PMIx launcher may not provide it
    abi: str | None  # mpi4py's name for the only kind of library that the launcher can start

    def can_start(self, vendor: str) -> bool:
        """Return False if this launcher certainly cannot start the MPI library of `vendor`.

        Other mismatches show only after initialization, as a wrong number of ranks.
        """
        if self.abi == "openmpi":
            return vendor == "Open MPI"
        return not (vendor == "Open MPI" and "HYDI_CONTROL_FD" in os.environ)


# Each row has the name, the rank variable, the size variable and the ABI.
# Inside a Slurm job an mpirun's ranks inherit Slurm's variables too, so those come last.
_LAUNCHERS = (
    ("Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "openmpi"),
    ("MPICH's mpirun (or another PMI launcher)", "PMI_RANK", "PMI_SIZE", None),
    ("Slurm's srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", None),
)


def find_launcher() -> Launcher | None:
    """Return the launcher, or None for a single process, which needs no MPI library."""
    for name, rank_variable, size_variable, abi in _LAUNCHERS:
        if size_variable in os.environ:
            rank, size = int(os.environ.get(rank_variable, 0)), int(os.environ[size_variable])
            return None if size == 1 else Launcher(name, rank, size, abi)
    if "PMIX_RANK" in os.environ:
        return Launcher("A PMIx launcher", int(os.environ["PMIX_RANK"]), None, None)
    return None
