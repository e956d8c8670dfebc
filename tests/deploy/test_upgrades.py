"""The installer keeps a board working when an upgrade fails or is interrupted."""

import os
import re
import shutil
from typing import NamedTuple

import pytest

from tests.support.bundles import DEPLOY_DIRECTORY, run_program, write_checksums, write_shell_script

pytestmark = pytest.mark.slow


class BoardState(NamedTuple):
    link_targets: list  # of `current` and `previous`
    releases: set
    settings_files: dict  # each file's text


class MockBoard:
    """Runs the installer, service steps included, in a directory with stubs for Python and systemd.

    The installed `scenewise` command is the stub named `doctor`.
    """

    def __init__(self, directory):
        self.root, self.bundle = directory / "root", directory / "a bundle"
        self.stub_directory = directory / "bin"
        self.prefix = self.root / "opt/scenewise"
        self.settings_path = self.root / "etc/scenewise/scenewise.toml"
        for name in ("run/systemd/system", "etc/systemd/system"):
            (self.root / name).mkdir(parents=True)
        self._write_bundle()
        for name in ("systemd-sysusers", "chown", "chgrp", "sync", "systemctl", "doctor"):
            self.write_stub(name, "")
        self.write_stub("runuser", 'shift 3; exec "$@"')
        self.write_stub(
            "python3.11",
            'case $1 in -Ic) echo riscv64 3.11 && exit; esac; mkdir "$5/bin"; cd "$5/bin"\n'
            f'ln -s /bin/true python; ln -s "{self.stub_directory}/doctor" scenewise',
        )

    def _write_bundle(self):
        """Write a bundle of placeholders, whose installer has its system paths under `root`."""
        shutil.copytree(DEPLOY_DIRECTORY / "systemd", self.bundle / "systemd")
        for name in ("scenes.model", "scenewise.toml", "wheels/pip-1.whl"):
            write_shell_script(self.bundle / name, "")
        (self.bundle / "TARGET").write_text("scenewise riscv64 3.11\n")
        write_checksums(self.bundle)
        script = (DEPLOY_DIRECTORY / "install.sh").read_text()
        assert "root=''" in script  # otherwise it would install on this machine
        script = script.replace("root=''", f"root='{self.root}'")
        script = re.sub(r" (/etc/sys|/run/)", r' "$root"\1', script)
        write_shell_script(self.bundle / "install.sh", script)

    def write_stub(self, name, script):
        write_shell_script(self.stub_directory / name, script)

    def run_installer(self):
        env = {"PATH": f"{self.stub_directory}:{os.environ['PATH']}"}
        # A background job ignores some signals, and a shell cannot trap those.
        command = ["env", "--default-signal", self.bundle / "install.sh"]
        return run_program(*command, env=env, check=False, start_new_session=True)

    def read_state(self):
        return BoardState(
            [(self.prefix / link).resolve() for link in ("current", "previous")],
            set(self.prefix.glob("releases/*")),
            {path: path.read_text() for path in self.settings_path.parent.glob("*")},
        )


@pytest.fixture
def board(tmp_path):
    """A board with two releases installed."""
    board = MockBoard(tmp_path)
    assert f"Wrote the settings in {board.settings_path}" in board.run_installer().stdout
    assert f"Kept the settings in {board.settings_path}" in board.run_installer().stdout
    return board


def test_release_is_rolled_back_if_its_service_does_not_start(board, tmp_path):
    state_before, old_release = board.read_state(), (board.prefix / "current").readlink()
    with (board.bundle / "systemd/scenewise.service").open("a") as unit:
        unit.write("# new")
    is_old_release = f'[ "$(readlink "{board.prefix}/current")" = "{old_release}" ]'
    restart = f'{is_old_release} && touch "{tmp_path}/restarted"'
    board.write_stub("systemctl", f'[ "$1" != restart ] || {{ {restart}; }}')
    result = board.run_installer()
    assert result.returncode == 1 and "journalctl" in result.stderr
    assert (tmp_path / "restarted").exists()
    assert board.read_state() == state_before
    assert "# new" not in (board.root / "etc/systemd/system/scenewise.service").read_text()


def test_manually_linked_release_is_not_deleted(board):
    release = (board.prefix / "current").resolve()
    run_program("ln", "-sfn", f"{release}/", board.prefix / "current")
    board.write_stub("doctor", "exit 1")
    assert board.run_installer().returncode == 1
    assert (board.prefix / "current/scenes.model").exists()


@pytest.mark.parametrize("signal_name", ["HUP", "INT", "PIPE", "TERM"])
def test_signal_before_the_switch_changes_nothing(board, signal_name):
    board.settings_path.unlink()
    state_before = board.read_state()
    board.write_stub("doctor", f"kill -{signal_name} 0")
    assert board.run_installer().returncode == 130
    assert board.read_state() == state_before


def test_signal_during_the_switch_is_ignored(board, tmp_path):
    board.write_stub("systemctl", f'kill -HUP 0; echo "$@" >> "{tmp_path}/systemctl.log"')
    assert board.run_installer().returncode == 0
    assert "restart scenewise\n" in (tmp_path / "systemctl.log").read_text()


def test_release_left_by_a_killed_installer_is_removed_before_unpacking(board):
    board.write_stub("doctor", "kill -KILL 0")
    for _ in range(2):
        assert board.run_installer().returncode < 0
        assert len(board.read_state().releases) == 3


def test_initial_settings_are_checked_in_their_final_directory(board):
    """Relative paths in the settings, such as that of the keys, start from there."""
    board.settings_path.rename(board.settings_path.with_name("keys"))
    board.write_stub("doctor", '[ -e "$(dirname "$4")/keys" ]')
    assert board.run_installer().returncode == 0
    assert board.settings_path.exists()


def test_settings_link_to_an_unmounted_disk_is_not_replaced(board):
    board.settings_path.unlink()
    board.settings_path.symlink_to("unmounted/scenewise.toml")
    result = board.run_installer()
    assert result.returncode == 1 and str(board.settings_path) in result.stderr
    assert board.settings_path.is_symlink()
