import pytest

from tests.support.cli import run_cli


@pytest.fixture
def run_doctor(monkeypatch):
    """A function that runs `doctor`, and returns the exit code and the output lines by subject.

    It skips the library and MPI checks, which start processes and have their own tests.
    """
    monkeypatch.setattr("scenewise.doctor.machine.LIBRARIES", {})
    monkeypatch.setattr("scenewise_trainer.mpi.check.check_mpi", str)
    monkeypatch.setattr("scenewise.doctor.vehicle._WARM_UP_S", 0.05)

    def run_doctor(*arguments):
        result = run_cli("doctor", *arguments)
        return result.exit_code, {line.split()[1]: line for line in result.stdout.splitlines()}

    return run_doctor
