"""Reading labelled datasets from class directories and from a CSV."""

import math
import os

import numpy as np
import pytest

from scenewise.errors import ScenewiseError
from scenewise_trainer.datasets.csv_reader import MAX_BYTES
from scenewise_trainer.datasets.dataset import get_class_names, read_dataset
from scenewise_trainer.datasets.entry import DatasetEntry

CSV_TEXT = """file,label,start,end,group
clips/flight.mp4,forest,0,90.5,day one
clips/flight.mp4,côte,90.5,1:00:08,day one
côte 1.jpg,côte,,,
"""


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.fixture
def read_csv(tmp_path):
    """A function that reads text or bytes as labels.csv, beside the files that CSV_TEXT lists."""
    create_files(tmp_path, "clips/flight.mp4", "côte 1.jpg", "raw.h264")

    def read_csv(text):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_dataset(tmp_path / "labels.csv")

    return read_csv


def test_class_directories_tolerate_encodings_links_and_system_files(tmp_path, caplog):
    latin1_name = os.fsdecode(b"for\xeat")
    create_files(tmp_path, "co\u0302te/a.JPG", "côte/b.png", f"{latin1_name}/2024/c.jpeg")
    create_files(tmp_path, "__MACOSX/côte/._a.JPG", "côte/Thumbs.db", "README.txt", "stray.jpg")
    create_files(tmp_path, ".store/d.jpg")
    (tmp_path / "open sea").symlink_to(tmp_path / ".store")
    entries = read_dataset(tmp_path)
    assert get_class_names(entries) == ("côte", r"for\xeat", "open sea")
    assert sorted(entry.path.stem for entry in entries) == list("abcd")
    assert "stray.jpg" in caplog.text


@pytest.mark.parametrize(
    ("file_names", "pattern"),
    [
        pytest.param(["a.jpg"], "my_data ", id="no classes"),
        pytest.param(["coast/a.jpg", "forest/notes.txt"], "'forest'", id="empty class"),
        pytest.param(["coast/a.jpg", "Coast/b.jpg"], "'Coast'.*'coast'", id="mixed case"),
        pytest.param(["Train/coast/a.jpg", "test/coast/b.jpg"], "Train, test", id="splits"),
    ],
)
def test_invalid_class_directories_are_rejected(tmp_path, file_names, pattern):
    create_files(tmp_path / "my_data", *file_names)
    with pytest.raises(ScenewiseError, match=pattern):
        read_dataset(tmp_path / "my_data")


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        pytest.param("missing", "/missing ", id="missing path"),
        pytest.param("flight.MP4", r"flight\.MP4.*file,label,start,end", id="unlabelled video"),
        pytest.param(".", "/coast .*link", id="broken link"),
    ],
)
def test_invalid_dataset_path_is_rejected(tmp_path, name, pattern):
    create_files(tmp_path, "flight.MP4")
    (tmp_path / "coast").symlink_to("unmounted")
    with pytest.raises(ScenewiseError, match=pattern):
        read_dataset(tmp_path / name)


CSV_VARIANTS = {
    "plain": CSV_TEXT,
    "BOM and CRLF": "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
    "CR": CSV_TEXT.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CSV_TEXT.replace(",", ";").replace("90.5", "90,5"),
    "tabs": CSV_TEXT.replace(",", "\t"),
    "spaces": CSV_TEXT.replace(",", " , ").replace("file", "File"),
    "title and blank rows": "Survey of May,,\n\n" + CSV_TEXT + ",,,,\n\n",
    "notes": CSV_TEXT.replace("group\n", "group,notes\n").replace("one\n", 'one,"wet,\ndark"\n'),
    "paths": CSV_TEXT.replace("clips/flight.mp4", "Clips\\FLIGHT.MP4").replace("ô", "o\u0302"),
    "h:mm:ss": CSV_TEXT.replace("90.5", "00:01:30.500").replace("day one", "Day One", 1),
    "duplicate row": CSV_TEXT + "côte 1.jpg,côte\n",
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_dialects_give_the_same_entries(read_csv, tmp_path, variant):
    assert read_csv(CSV_VARIANTS[variant]) == [
        DatasetEntry(tmp_path / "clips/flight.mp4", "forest", 0, 90.5, "day one"),
        DatasetEntry(tmp_path / "clips/flight.mp4", "côte", 90.5, 3608, "day one"),
        DatasetEntry(tmp_path / "côte 1.jpg", "côte", 0, math.inf, None),
    ]


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        ("1:00:08", "1:40", "line 3: '1:40'.*h:mm:ss"),
        ("1:00:08", '"1,200"', "line 3: '1,200'.*h:mm:ss"),
        ("1:00:08", "0:61:00", "line 3: '0:61:00'.*h:mm:ss"),
        ("1:00:08", "-5", "line 3: '-5'.*h:mm:ss"),
        ("1:00:08", "80", r"line 3: `end` \(80 s\).*`start` \(90\.5 s\)"),
        ("0,90.5", "0,91", r"lines 2 and 3 .*flight\.mp4"),
        ("0,90.5", "0,90,5", "line 2: 6 cells.* 5"),
        ("forest", "", "line 2: `label`"),
        ("forest", "Côte", "'Côte'.*'côte'"),
        ("côte,90.5", '"côte,90.5', "line 4: .*quotes"),
        ("côte 1.jpg", "côte 2.jpg", r"line 4: .*côte 2\.jpg"),
        ("côte,,,", "côte,1,2,", r"line 4: côte 1\.jpg.*`start` and `end`"),
        ("clips/flight.mp4", "raw.h264", r"line 2: raw\.h264.*ffmpeg"),
        ("label", "class", "`file` and `label`.*file,label,start,end,group"),
        ("start", "start (s)", r"'start \(s\)'.*`start`"),
        ("start", "strat", "'strat'.*`start`"),
        ("end", "stop time", "'stop time'.*`end`"),
        ("group", "end", "two `end`"),
    ],
)
def test_invalid_csv_is_rejected_with_its_location(read_csv, old, new, pattern):
    with pytest.raises(ScenewiseError, match=rf"labels\.csv.*{pattern}"):
        read_csv(CSV_TEXT.replace(old, new))


def test_csv_without_rows_is_rejected(read_csv):
    with pytest.raises(ScenewiseError, match=r"labels\.csv.* rows"):
        read_csv("file,label\n")


def test_oversized_csv_is_rejected(tmp_path):
    (path := tmp_path / "labels.csv").write_text(CSV_TEXT)
    os.truncate(path, MAX_BYTES + 1)
    with pytest.raises(ScenewiseError, match=r"labels\.csv.*256 MiB"):
        read_dataset(path)


def test_csv_that_is_not_utf8_is_rejected(read_csv):
    with pytest.raises(ScenewiseError, match="UTF-8"):
        read_csv(CSV_TEXT.encode("cp1252"))


@pytest.mark.slow
def test_mutated_csv_gives_valid_entries_or_a_scenewise_error(read_csv):
    rng, replacements = np.random.default_rng(0), ["", *',;"\n\0:./ 9-é']
    for _ in range(500):
        characters = list(CSV_TEXT)
        for index in rng.integers(len(characters), size=2):
            characters[index] = replacements[rng.integers(len(replacements))]
        try:
            entries = read_csv("".join(characters))
        except ScenewiseError as error:
            assert "labels.csv" in str(error)
            continue
        for entry in entries:
            assert entry.path.exists() and entry.label and 0 <= entry.start_s < entry.end_s
