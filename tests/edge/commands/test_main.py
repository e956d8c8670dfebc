import signal
import subprocess
import sys

import pytest

from scenewise.commands.main import parse_arguments
from tests.support.cli import run_cli
from tests.support.loopback import wait_until


def test_unrecognized_url_is_quoted_without_its_password():
    result = run_cli("watch", "ipc://labels", "rtsp://pilot:hunter2@camera/live")
    assert result.exit_code == 2
    assert "rtsp://" in result.stderr and "hunter2" not in result.stderr


@pytest.mark.parametrize(
    ("command", "expected_form"),
    [
        ("classify m a.jpg --region 0,0,1,half", "0,0,1,0.8"),
        ("classify m a.jpg --threshold coast", "CLASS=P"),
        ("bench m --size 640", "WIDTHxHEIGHT"),
    ],
)
def test_malformed_value_error_shows_the_expected_form(command, expected_form):
    *_, value = arguments = command.split()
    result = run_cli(*arguments)
    error_line = result.stderr.splitlines()[-1]
    assert result.exit_code == 2 and value in error_line and expected_form in error_line


@pytest.mark.parametrize(
    ("command", "expected_values"),
    [
        ("camera . --fps 0", ["--fps", "0"]),
        ("camera empty", ["empty"]),
        ("run m --config none.toml", ["none.toml"]),
        ("run m --late-after -1", ["late_after", "-1"]),
        pytest.param("run m" + " --source 0" * 65, ["64"], id="too many cameras"),
    ],
)
def test_invalid_setting_fails_with_one_line(command, expected_values, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # keep pytest's own handlers
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    result = run_cli(*command.split())
    (error_line,) = result.stderr.splitlines()
    assert result.exit_code == 1 and all(value in error_line for value in expected_values)


def test_missing_dependency_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "scenewise_trainer.commands.train", None)
    result = run_cli("train", "images")
    assert result.exit_code == 1 and "[train]" in result.stderr


def test_watch_exits_quietly_on_broken_pipe(rig):
    command = [sys.executable, "-m", "scenewise", "watch", rig.labels_endpoint]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        watch.stdout.close()
        assert watch.wait(30) == 141
        (hint,) = watch.stderr.read().decode().splitlines()
    assert rig.labels_endpoint in hint


def test_watch_exits_quietly_on_sigint(rig):
    def restore_sigint():  # a background job inherits SIG_IGN
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    watch = rig.start_cli("watch", rig.labels_endpoint, preexec_fn=restore_sigint)
    wait_until(lambda: "no_signal (expired)" in watch.stdout)
    watch.signal(signal.SIGINT)
    assert watch.wait() == 130
    (hint,) = watch.stderr.splitlines()
    assert rig.labels_endpoint in hint


def test_flag_is_accepted_between_models_and_files():
    intermixed = parse_arguments("classify a=x b=y --csv o.csv f.mp4".split())
    assert intermixed == parse_arguments("classify a=x b=y f.mp4 --csv o.csv".split())
