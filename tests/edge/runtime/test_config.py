from pathlib import Path

import pytest

from scenewise.common.sanitization import escape_unprintable, redact_credentials
from scenewise.errors import ScenewiseError
from scenewise.runtime.config import CameraConfig, load_config


@pytest.fixture
def write_config(tmp_path):
    def write_config(text):
        (tmp_path / "run.toml").write_text(f'model = "scenes.model"\n{text}')
        return tmp_path / "run.toml"

    return write_config


def test_default_frames_endpoint_applies_only_without_other_inputs():
    assert load_config(model="m").frames == ("tcp://127.0.0.1:5555",)
    assert load_config(model="m", source=["0"]).frames == ()
    assert load_config(model="m", listen="ipc://a").frames == ()


def test_sources_are_named_or_numbered():
    sources = ["0", "rear=a.mp4", "rtsp://cam/s?a=b", "raw:2x2:gray:a=b"]
    config = load_config(model="m", source=sources)
    assert {name: camera.source for name, camera in config.cameras.items()} == {
        "camera0": "0",
        "rear": "a.mp4",
        "camera1": "rtsp://cam/s?a=b",
        "camera2": "raw:2x2:gray:a=b",
    }


def test_flags_override_file_and_paths_are_relative_to_file(write_config, tmp_path):
    path = write_config(
        """timeout = 2
        rate = 10
        source = "front=clip.mp4"
        thresholds = { coast = 0.9, forest = 0.8 }
        [cameras.front]
        rotate = 180
        [cameras.rear]
        source = "/dev/video2"
        rate = 5
        """
    )
    config = load_config(path, timeout=3, thresholds=[("coast", 0.95)])
    assert (config.models, config.timeout) == ({"": str(tmp_path / "scenes.model")}, 3)
    assert config.thresholds == {"coast": 0.95, "forest": 0.8}
    front, rear = map(config.get_camera_config, ("front", "rear"))
    assert front == CameraConfig(str(tmp_path / "clip.mp4"), rate=10, rotate=180, models=("",))
    assert rear == CameraConfig("/dev/video2", rate=5, models=("",))


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [
        ("timout = 2", "timout.*'timeout'"),
        ("[cameras.front]\nrotation = 90", "rotation.*'rotate'"),
        ("[cameras.front]\nrotate = 45", "0, 90, 180 or 270"),
        ("region = [0, 0, 640, 480]", "fractions"),
        ("timeout = 0", "`timeout` is 0"),
        ("timeout = nan", "timeout"),
        ("rate = 0.5", "rate=0.5.*timeout=1"),
        ('source = ["a=0", "a=1"]', "sources.*'a'"),
        ("class_codes = { coast = 0 }", "class_codes.coast` is 0"),
        ("class_codes = { coast = 1, forest = 1 }", "share.*class_codes"),
        ('source = "front=0"\nmavlink_camera = "Front"', "mavlink_camera.*'Front'.*'front'"),
    ],
)
def test_invalid_setting_is_named_in_error(write_config, text, expected_pattern):
    with pytest.raises(ScenewiseError, match=expected_pattern):
        load_config(write_config(text))


def test_config_error_redacts_password(write_config):
    with pytest.raises(ScenewiseError, match=r"cameras\.front.*table") as error:
        load_config(write_config('cameras.front = "rtsp://admin:hunter2@cam/live"'))
    assert "hunter2" not in str(error.value)


def test_manual_has_valid_example_and_documents_every_key(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/running.md").read_text(encoding="utf-8")
    (tmp_path / "run.toml").write_text(manual.split("```toml")[1].split("```")[0])
    config = load_config(tmp_path / "run.toml")
    assert config.get_camera_config("rear").rotate == 180
    assert [key for key in vars(config) if f"`{key}" not in manual] == []


def test_missing_model_raises():
    with pytest.raises(ScenewiseError, match=r"MODEL.*--config"):
        load_config()


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://admin:hunter2@cam/live",
        "rtsp://admin:a/b@c hunter2@cam:554/live",
        "http://cam/video?user=admin&password=hunter2",
        "http://cam/video?password=a@hunter2",
        "rtsp://cam/user=admin&password=hunter2.sdp",
        "admin:hunter2@cam/live",
    ],
)
def test_credentials_are_redacted_in_any_part_of_url(url):
    redacted = redact_credentials(f"Cannot open {url} today")
    assert "hunter2" not in redacted
    assert redacted.startswith("Cannot open") and redacted.endswith("today")


def test_terminal_control_characters_are_escaped():
    assert escape_unprintable("côte\n\x1b[2J") == "côte\\n\\x1b[2J"


def test_url_given_as_model_suggests_source_flag_and_redacts_password():
    with pytest.raises(ScenewiseError, match="--source") as error:
        load_config(model="rtsp://me:hunter2@cam/live")
    assert "hunter2" not in str(error.value)


def test_tilde_with_unknown_user_is_literal_file_name(tmp_path):
    (tmp_path / "run.toml").write_text('model = "~no-such-user.model"')
    assert load_config(tmp_path / "run.toml").models == {"": str(tmp_path / "~no-such-user.model")}
