"""`camera` with its source in an environment variable, as its systemd unit starts it."""

import os
import re
import shlex
from pathlib import Path

from tests.support.bundles import DEPLOY_DIRECTORY
from tests.support.cli import run_cli
from tests.support.loopback import STARTUP_TIMEOUT_S


def test_systemd_unit_hides_source_from_ps_and_from_subprocess(rig, tmp_path):
    unit = (DEPLOY_DIRECTORY / "systemd/scenewise-camera@.service").read_text()
    source = f"raw:64x48:gray:sh -c 'env > {tmp_path}/env; exec cat /dev/zero # hunter2'"
    command = re.search(r"^ExecStart=\S+ (.*)", unit, re.M)[1].replace("%i", "front")
    command = command.replace("$FLAGS", f"--frames {rig.frames_endpoint}")
    arguments = [argument.replace("${SOURCE}", source) for argument in shlex.split(command)]
    camera = rig.start_cli(*arguments, env=os.environ | {"SOURCE": source})
    assert rig.connect_reader(endpoint=rig.frames_endpoint).socket.poll(STARTUP_TIMEOUT_S * 1000)
    assert b"hunter2" not in Path(f"/proc/{camera.pid}/cmdline").read_bytes()
    inherited_environment = (tmp_path / "env").read_text()
    assert "PATH=" in inherited_environment and "hunter2" not in inherited_environment


def test_missing_source_variable_is_named(monkeypatch):
    monkeypatch.delenv("FRONT_CAMERA", raising=False)
    result = run_cli("camera", "--source-env", "FRONT_CAMERA")
    assert result.exit_code == 1 and "FRONT_CAMERA" in result.stderr
