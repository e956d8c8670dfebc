"""The MPI check of `doctor`, with launchers that cannot start a job."""

import pytest

from scenewise.doctor import CheckWarning
from scenewise.errors import ScenewiseError
from scenewise_trainer.mpi import check
from scenewise_trainer.mpi.launcher import find_launcher


@pytest.fixture
def install_mpirun(tmp_path, monkeypatch):
    """A function that makes a shell script the only program on PATH, under the name mpirun."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install_mpirun(script):
        (tmp_path / "mpirun").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "mpirun").chmod(0o755)

    return install_mpirun


def test_missing_launcher_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CheckWarning, match=r"mpirun.*PATH"):
        check.check_mpi()


@pytest.mark.slow
def test_launcher_that_refuses_root_is_a_warning(install_mpirun):
    install_mpirun("echo 'mpirun has detected an attempt to run as root.'")
    with pytest.raises(CheckWarning, match=r"/mpirun .*root"):
        check.check_mpi()


@pytest.mark.slow
def test_launcher_that_hangs_is_an_error(install_mpirun, monkeypatch):
    install_mpirun("exec /bin/sleep 5")
    monkeypatch.setattr(check, "_TIMEOUT_S", 0.1)
    with pytest.raises(ScenewiseError, match=r"0\.1 s.*hostname"):
        check.check_mpi()


def test_pmix_launcher_is_detected_without_a_size(monkeypatch):
    monkeypatch.setenv("PMIX_RANK", "3")
    launcher = find_launcher()
    assert (launcher.rank, launcher.size) == (3, None)
