"""GPS positions, and the CSV and GeoJSON outputs of `classify`."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD

from scenewise.batch.classification import LabelledFrame
from scenewise.batch.csv_writer import open_csv_writer
from scenewise.batch.geojson import open_geojson_writer
from scenewise.batch.positions import PositionReader, read_exif_position
from scenewise.batch.subtitles import Position, SubtitleTrack
from scenewise.errors import ScenewiseError
from scenewise.transport.label_message import LabelMessage
from tests.support.cli import run_cli
from tests.support.synthetic_data import write_flight_video

# {0} is the latitude and {1} the longitude.
LAYOUTS = [
    '<font size="28">SrtCnt : 1\n[latitude: {0}] [longitude: {1}] [rel_alt: 3.0] </font>',
    "[longtitude : {1}] [latitude : {0}]",
    "HOME(1.0000,2.0000) 2020.05.06 09:30:00\nGPS({1},{0},19) BAROMETER:7.5\nISO:200",
    "F/4.5, SS 80, ISO 200, EV 0, DZOOM 1.000, GPS ({1}, {0}, 21), D 9.00m, H 7.50m",
    "F/4.5, SS 80, ISO 200, EV 0, RTK ({1}, {0}, 21), HOME (1.0000, 2.0000, 7.50m), D 9.00m",
    "2020.05.06 09:30:00\nGPS({0},{1},7.5M) BAROMETER:7.5M",
]
# Both coordinates are valid latitudes, so only the layout distinguishes them.
ROUTE = [(48.1 + step / 1000, -11.5) for step in range(4)]
GPS_TAGS = {
    GPS.GPSLatitudeRef: "S",
    GPS.GPSLatitude: (12.0, 30.0, 36.0),
    GPS.GPSLongitudeRef: "W",
    GPS.GPSLongitude: (45.0, 15.0, 18.0),
}
EXIF_POSITION = (-12.51, -45.255)

for_each_output_flag = pytest.mark.parametrize("flag", ["--csv", "--geojson"])


def build_subtitles(layout, positions=ROUTE):
    """Return SRT text with a one-second cue for each position."""
    return "".join(
        f"{index + 1}\n00:00:0{index},000 --> 00:00:0{index + 1},000\n"
        + layout.format(*map("{:.4f}".format, position))
        + "\n\n"
        for index, position in enumerate(positions)
    )


def parse_track(text, directory):
    (directory / "track.srt").write_bytes(text.encode())
    return SubtitleTrack(directory / "track.srt")


def write_geotagged_image(path, tags):
    (exif := Image.Exif())[IFD.GPSInfo] = tags
    Image.new("RGB", (64, 64)).save(path, exif=exif.tobytes())
    return path


def build_labelled_frame(label="a", position=None, frame_index=None, path="a.mp4"):
    """Return a frame of a video at 1 fps, or a still image if `frame_index` is None."""
    message = LabelMessage(status="ok", label=label, frame=frame_index, scores={label: 1.0})
    position = position and Position(*position)
    return LabelledFrame(Path(path), None, message, frame_index, 1, position)


@pytest.fixture(scope="module")
def media_directory(build_shared, scenes):
    """A read-only directory: a 4 s video with subtitles, a geotagged image and an untagged one."""

    def write_media(directory):
        write_flight_video(directory / "dji_1.avi", ("city", "coast"))
        (directory / "DJI_1.SRT").write_text(build_subtitles(LAYOUTS[2]))
        write_geotagged_image(directory / "geotagged.jpg", GPS_TAGS)
        cv2.imwrite(str(directory / "untagged.png"), scenes["city"])

    return build_shared("geotagged-media", write_media)


@pytest.fixture
def image_paths(tmp_path):
    return [write_geotagged_image(tmp_path / f"dji_{index}.jpg", GPS_TAGS) for index in (1, 2)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_track_returns_position_of_active_cue(layout, tmp_path):
    track = parse_track("\ufeff" + build_subtitles(layout).replace("\n", "\r\n"), tmp_path)
    positions = [track.get_position(timestamp_s) for timestamp_s in (0, 0.96, 1, 3.96)]
    assert np.allclose(positions, [ROUTE[0], ROUTE[0], ROUTE[1], ROUTE[3]], rtol=0, atol=1e-9)
    assert track.get_position(4) is None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_truncation_or_lost_byte_never_swaps_coordinates(layout, tmp_path):
    text = build_subtitles(layout, ROUTE[:1])
    for offset in range(len(text)):
        truncated = text[:offset]
        for corrupted in truncated, truncated + text[offset + 1 :]:
            try:
                position = parse_track(corrupted, tmp_path).get_position(0)
            except ScenewiseError:
                continue
            assert not position or position.latitude > 0
            assert corrupted != truncated or position == ROUTE[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (build_subtitles("GPS({0},{1},19)"), "layout"),
        (build_subtitles("GPS({0},{1},7.5) BAROMETER(7.5) HOME(1.0,2.0)"), "layout"),
        (build_subtitles("[iso : 100]"), "no coordinates"),
        (build_subtitles(LAYOUTS[0], [(0, 0)]), "no fix"),
        (build_subtitles(LAYOUTS[0], [(120, 10)]), "no fix"),
        ("", "UTF-8"),
    ],
    ids=["bare", "reordered", "no coordinates", "zeros", "out of range", "empty"],
)
def test_unusable_subtitles_log_path_and_cause(text, cause, tmp_path, caplog):
    (tmp_path / "a.srt").write_text(text)
    assert PositionReader().read_position(tmp_path / "a.mp4", 0.5) is None
    assert cause in caplog.text.partition("a.srt")[2]


def test_lost_fix_is_not_interpolated(tmp_path):
    track = parse_track(build_subtitles(LAYOUTS[0], [(0, 0), ROUTE[0]] * 2), tmp_path)
    assert [track.get_position(second + 0.5) for second in range(4)] == [None, ROUTE[0]] * 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
def test_exif_position_is_read_from_each_format(suffix, tmp_path):
    path = write_geotagged_image(tmp_path / f"a.{suffix}", GPS_TAGS)
    assert read_exif_position(path) == EXIF_POSITION


def test_exif_position_ignores_and_restores_pillow_pixel_limit(image_paths, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1)
    assert read_exif_position(image_paths[0]) == EXIF_POSITION
    assert Image.MAX_IMAGE_PIXELS == 1


@pytest.mark.parametrize(
    "invalid_tags",
    [
        {GPS.GPSLatitudeRef: ""},
        {GPS.GPSStatus: "V"},
        {GPS.GPSLatitude: (0.0,) * 3, GPS.GPSLongitude: (0.0,) * 3},
        {GPS.GPSLatitude: (91.0,) * 3},
    ],
)
def test_invalid_exif_gives_no_position(invalid_tags, tmp_path):
    path = write_geotagged_image(tmp_path / "a.jpg", GPS_TAGS | invalid_tags)
    assert read_exif_position(path) is None


@pytest.mark.slow
def test_json_csv_and_geojson_outputs_agree(model_path, media_directory, tmp_path):
    csv_path, geojson_path = tmp_path / "out.csv", tmp_path / "out.geojson"
    flags = ["--json", "--csv", csv_path, "--geojson", geojson_path]
    thresholds = ["--threshold=city=0.55", "--threshold=coast=0.55"]
    result = run_cli("classify", model_path, media_directory, *flags, *thresholds)
    assert result.exit_code == 0
    messages = [json.loads(line) for line in result.stdout.splitlines()]
    expected_times_s = [index / 25 for index in range(100)] + [None, None]
    assert [message["seconds"] for message in messages] == expected_times_s
    positions = [(message["latitude"], message["longitude"]) for message in messages]
    assert positions[:100:25] == [pytest.approx(position) for position in ROUTE]
    assert positions[100:] == [EXIF_POSITION, (None, None)]

    with csv_path.open(newline="") as file:
        for row, message in zip(csv.DictReader(file), messages, strict=True):
            for key in ("file", "seconds", "latitude", "longitude", "status", "label"):
                assert row[key] == ("" if message[key] is None else str(message[key]))
            assert float(row["score_coast"]) == pytest.approx(message["scores"]["coast"], abs=1e-6)

    *segments, point = json.loads(geojson_path.read_text())["features"]
    assert point["geometry"] == {"type": "Point", "coordinates": [*EXIF_POSITION[::-1]]}
    assert sum(segment["properties"]["frames"] for segment in segments) == 100
    city, coast = (segment for segment in segments if segment["properties"]["label"])
    assert (city["properties"]["label"], coast["properties"]["end_s"]) == ("city", 4)
    assert np.allclose(city["geometry"]["coordinates"], np.fliplr(ROUTE[:3]), rtol=0)
    assert " 1 frame" in result.stderr.partition(geojson_path.name)[2]  # the untagged image


def test_line_is_split_at_lost_fix_and_antimeridian(tmp_path):
    positions = [(1, 179.8), (1, 179.9), (1, -179.9), None, (2, -179.8), (2, -179.7)]
    with open_geojson_writer(tmp_path / "a.json") as write_frame:
        for index, position in [*enumerate(positions), (0, (5, 5))]:
            write_frame(build_labelled_frame(position=position, frame_index=index))
    first, second = json.loads((tmp_path / "a.json").read_text())["features"]
    assert first["geometry"]["coordinates"] == [
        [[179.8, 1], [179.9, 1]],
        [[-179.9, 1]] * 2,
        [[-179.8, 2], [-179.7, 2]],
    ]
    assert second["geometry"]["type"] == "Point"


@pytest.mark.parametrize(
    ("name", "is_escaped"),
    [(name, True) for name in ("=1+1", " @x", "-a", "+a", "\ta", "007", "1e5", "3-4", "TRUE", "'a")]
    + [(name, False) for name in ("0412.mp4", 'a,"b"\n=c', "forêt", "e")],
)
def test_csv_escapes_names_that_spreadsheets_convert(name, is_escaped, tmp_path):
    with open_csv_writer(path := tmp_path / "a.csv", [name]) as write_frame:
        write_frame(build_labelled_frame(name, (-1.5, 2), path=name))
    with path.open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    expected = f"'{name}" if is_escaped else name
    assert (row["file"], row["label"], row["latitude"]) == (expected, expected, "-1.5")
    assert path.read_bytes().startswith(b"\xef\xbb\xbf") != name.isascii()


@for_each_output_flag
def test_unrelated_file_is_not_replaced(flag, model_path, image_paths, tmp_path):
    (path := tmp_path / "labels.csv").write_text("file,label\n")
    result = run_cli("classify", model_path, *image_paths, flag, path)
    assert (result.exit_code, result.stdout, path.read_text()) == (1, "", "file,label\n")


@for_each_output_flag
@pytest.mark.parametrize("edit_kind", ["changed", "appended", "truncated"])
def test_edited_output_is_not_replaced(flag, edit_kind, model_path, image_paths, tmp_path):
    arguments = ["classify", model_path, *image_paths, flag, path := tmp_path / "out"]
    assert run_cli(*arguments).exit_code == 0
    original = path.read_bytes()
    edited = {
        "changed": original.replace(b"dji_1", b"dji_9", 1),
        "appended": original + b"checked\n",
        "truncated": b"".join(original.splitlines(keepends=True)[:-1]),
    }[edit_kind]
    path.write_bytes(edited)
    assert run_cli(*arguments).exit_code == 1
    assert path.read_bytes() == edited


@for_each_output_flag
def test_unedited_output_is_replaced(flag, model_path, image_paths, tmp_path):
    arguments = ["classify", model_path, flag, path := tmp_path / "out"]
    for _ in range(2):  # the second run writes identical content
        assert run_cli(*arguments, *image_paths).exit_code == 0
    original = path.read_bytes()
    assert run_cli(*arguments, image_paths[0]).exit_code == 0
    assert path.read_bytes() != original


@for_each_output_flag
def test_missing_input_preserves_previous_output(flag, model_path, image_paths, tmp_path):
    arguments = ["classify", model_path, flag, path := tmp_path / "out"]
    assert run_cli(*arguments, *image_paths).exit_code == 0
    original = path.read_bytes()
    assert run_cli(*arguments, tmp_path / "missing.avi").exit_code == 1
    assert path.read_bytes() == original


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ogrinfo"), reason="needs GDAL's ogrinfo")
@pytest.mark.parametrize(
    ("name", "expected"),
    [("dji_1.avi", "Extent: (-11.500000, 48.100000)"), ("untagged.png", "Feature Count: 0")],
)
def test_gdal_reads_the_geojson(name, expected, model_path, media_directory, tmp_path):
    path = tmp_path / "a.json"
    assert run_cli("classify", model_path, media_directory / name, "--geojson", path).exit_code == 0
    process = subprocess.run(["ogrinfo", "-al", path], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stderr) == (0, "")
    assert expected in process.stdout


def test_real_samples_give_the_expected_position(real_data_directory):
    positions = {
        path.stem: PositionReader().read_position(path.with_suffix(".mp4"), 0)
        for path in (real_data_directory / "telemetry").glob("*.srt")
    }
    assert positions.pop("no-position") is None
    exif_position = read_exif_position(real_data_directory / "cases/geotagged.jpg")
    assert {*positions.values(), exif_position} == {EXIF_POSITION}
