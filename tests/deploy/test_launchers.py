"""Training under each MPI launcher, and the errors when the launcher and the library differ."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import scenewise
from scenewise.errors import ScenewiseError
from scenewise_trainer.mpi.check import check_mpi
from scenewise_trainer.mpi.launcher import find_launcher
from tests.support.bundles import DEPLOY_DIRECTORY, run_program, write_shell_script
from tests.support.recipes import QUICK_RECIPE

BIN_DIRECTORY = Path(sys.executable).parent
MPICH, OPEN_MPI = BIN_DIRECTORY / "mpirun", shutil.which("mpirun.openmpi")
JOIN_COMMAND = [sys.executable, "-m", "scenewise_trainer.mpi.check"]  # joins a job as `train` does
needs_open_mpi = pytest.mark.skipif(not OPEN_MPI, reason="needs Open MPI: apt install openmpi-bin")


@pytest.fixture(autouse=True)
def allow_root_and_oversubscription(monkeypatch):
    for name in ("ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe"):
        monkeypatch.setenv(f"OMPI_{name}", "1")
    monkeypatch.setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")


def build_path_with_launcher(launcher, directory):
    """Return a value for PATH on which `mpirun` is `launcher`."""
    write_shell_script(directory / "mpirun", f'exec "{launcher}" "$@"')
    return os.pathsep.join([str(directory), str(BIN_DIRECTORY), os.environ["PATH"]])


@needs_open_mpi
def test_slurm_script_trains_one_model_under_open_mpi(small_dataset, train_model, tmp_path):
    """tests/trainer/mpi/test_ranks.py trains under MPICH."""
    expected = train_model(small_dataset).load_model()
    (recipe_path := tmp_path / "quick.toml").write_text(QUICK_RECIPE)
    arguments = [small_dataset, "--method", recipe_path, "--out", tmp_path / "job.model"]
    env = {"SLURM_NTASKS": "2", "SLURM_SUBMIT_DIR": str(tmp_path)}
    env["PATH"] = build_path_with_launcher(OPEN_MPI, tmp_path)
    result = run_program("bash", DEPLOY_DIRECTORY / "train.sbatch", *arguments, env=env)
    assert result.stdout.count("job.model") == 1
    image = expected.file.arrays["probe"]
    actual = scenewise.load(tmp_path / "job.model").compute_self_test_vector(image)
    np.testing.assert_allclose(actual, expected.compute_self_test_vector(image), atol=1e-3)


@pytest.mark.slow
@needs_open_mpi
@pytest.mark.parametrize(
    ("launcher", "abi", "launcher_name", "library_name"),
    [
        (MPICH, "openmpi", "MPICH's mpirun", "Open MPI "),
        (OPEN_MPI, "mpich", "Open MPI's", "MPICH "),
    ],
)
def test_mismatched_library_is_reported_once(launcher, abi, launcher_name, library_name):
    env = {"MPI4PY_MPIABI": abi, "LD_LIBRARY_PATH": str(BIN_DIRECTORY.parent / "lib")}
    result = run_program(launcher, "-n", "2", *JOIN_COMMAND, env=env, check=False)
    assert result.returncode and result.stderr.count(launcher_name) == 1, result.stderr
    assert library_name in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_rank_fails_if_the_library_cannot_reach_the_other_ranks():
    env = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
    result = run_program(*JOIN_COMMAND, env=env, check=False)
    assert result.returncode == 1 and "srun" in result.stderr and "Traceback" not in result.stderr


def test_one_process_trains_without_mpi4py(run_training, small_dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)  # importing it now fails
    assert run_training(small_dataset, "--copies=0").load_model()


def test_innermost_launcher_is_found(monkeypatch):
    assert find_launcher() is None
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")  # one proxy of mpirun on each node
    monkeypatch.setenv("PMI_SIZE", "64")
    assert find_launcher().size == 64


@pytest.mark.slow
def test_doctor_starts_the_launcher_on_the_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", build_path_with_launcher(MPICH, tmp_path))
    assert "MPICH" in check_mpi()
    monkeypatch.setenv("MPI4PY_LIBMPI", "no-such-libmpi.so")
    with pytest.raises(ScenewiseError, match=r"\[train,mpich\]"):
        check_mpi()
