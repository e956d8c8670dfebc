from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scenewise.common.config_parser import check_range, parse_config, read_toml, serialize_config
from scenewise.errors import ScenewiseError


@dataclass
class Lens:
    zoom: float = 1.0
    profile: Path | None = None

    def __post_init__(self):
        check_range("zoom", self.zoom, 1, 10)


@dataclass
class Rig:
    name: str
    lag: int | Literal["auto"] = 1
    size: tuple[int, int] = (4, 3)
    lens: Lens | None = field(default_factory=Lens)
    spares: dict[str, Lens] = field(default_factory=dict)


def parse_rig(tmp_path, text):
    (tmp_path / "rig.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse_config(Rig, read_toml(tmp_path / "rig.toml"), "rig.toml")


def test_file_with_byte_order_mark_and_crlf_is_parsed(tmp_path):
    text = '\ufeffname = "é"\r\nlag = "auto"\r\nlens = false\r\n[spares.wide]\r\nzoom = 2\r\n'
    assert parse_rig(tmp_path, text) == Rig("é", "auto", (4, 3), None, {"wide": Lens(2.0)})


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a/b.icc", "rigs/a/b.icc"), ("/b.icc", "/b.icc"), ("~/b.icc", "/home/pilot/b.icc")],
)
def test_path_is_relative_to_directory_and_serialized_as_its_name(text, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/pilot")
    rig = parse_config(Rig, {"name": "a", "lens": {"profile": text}}, "rig.toml", Path("rigs"))
    assert rig.lens.profile == Path(expected)
    assert parse_config(Rig, serialize_config(rig), "stored").lens.profile == Path("b.icc")


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("", "`name`"),
        ('Name = "a"', "`Name`.*'name'"),
        ("name = 1", "`name`.* 1.*string"),
        ('name = "a"\nlag = true', "`lag`.*True"),
        ('name = "a"\nlag = "Auto"', "`lag`.*'Auto'.*'auto'"),
        ('name = "a"\nlag = 1.5', r"`lag`.*1\.5.*integer"),
        ('name = "a"\nsize = [1]', "`size`.* 1 .* 2"),
        ('name = "a"\nlens.zoom = nan', "`lens.zoom`.*nan"),
        ('name = "a"\nspares.x.zoom = 11', r"\[spares.x\].*`zoom`.*11"),
        ('name = "a"\nlens.profile = 3', "`lens.profile`.* 3.*path"),
        ("name = a", "rig.toml.*line 1"),
        pytest.param("name = " + "[" * 5000, "rig.toml.*TOML", id="deep"),
        pytest.param("lag = " + "9" * 5000, "rig.toml", id="long number"),
        pytest.param("#" * 2**21, "1 MiB", id="large"),
        (b'name = "\xe9"', "UTF-8"),
    ],
)
def test_error_names_key_and_value(tmp_path, text, pattern):
    with pytest.raises(ScenewiseError, match=pattern):
        parse_rig(tmp_path, text)


KEYS = st.sampled_from(["lag", "size", "lens", "spares", "zoom"])
VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.sampled_from(["auto", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None)
@given(KEYS, VALUES)
def test_arbitrary_table_is_parsed_to_declared_types_or_rejected(key, value):
    try:
        rig = parse_config(Rig, {"name": "a", key: value}, "rig.toml")
    except ScenewiseError as error:
        assert str(error).startswith("rig.toml: ") and key in str(error)
    else:
        assert rig.lag == "auto" or type(rig.lag) is int
        assert [type(number) for number in rig.size] == [int, int]
        assert all(1 <= lens.zoom <= 10 for lens in [rig.lens or Lens(), *rig.spares.values()])
