"""The systemd units, checked by systemd's own tools."""

import shutil

import pytest

from tests.support.bundles import DEPLOY_DIRECTORY, run_program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not shutil.which("systemd-analyze"), reason="needs systemd-analyze: apt install systemd"
    ),
]
UNIT_DIRECTORY = DEPLOY_DIRECTORY / "systemd"
UNIT_NAMES = ["scenewise.service", "scenewise-camera@.service"]


def verify_unit(name, text, directory):
    """Return the result of `systemd-analyze verify` on a unit file with `text`."""
    # The unit's program has to exist.
    (directory / name).write_text(text.replace("/opt/scenewise/current/bin/scenewise", "/bin/true"))
    instance = directory / name.replace("@", "@front")
    return run_program("systemd-analyze", "verify", "--recursive-errors=no", instance, check=False)


@pytest.mark.parametrize("name", UNIT_NAMES)
def test_unit_verifies_unless_a_key_is_misspelled(name, tmp_path):
    text = (UNIT_DIRECTORY / name).read_text()
    result = verify_unit(name, text, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert verify_unit(name, text.replace("ProtectSystem", "ProtectSistem"), tmp_path).returncode


@pytest.mark.parametrize("name", UNIT_NAMES)
def test_unit_is_hardened(name):
    """The threshold is an exposure of 2.5, on systemd's scale from 0 to 10."""
    flags = ["--offline=true", "--threshold=25"]
    run_program("systemd-analyze", "security", *flags, UNIT_DIRECTORY / name)


def test_service_user_can_access_cameras_and_serial_ports(tmp_path):
    (tmp_path / "etc").mkdir()
    flags = ["--dry-run", f"--root={tmp_path}"]
    log = run_program("systemd-sysusers", *flags, UNIT_DIRECTORY / "sysusers.conf").stderr
    assert all(f"'{name}'" in log for name in ("scenewise", "video", "dialout"))
