"""Reading the legend that maps mask values to classes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scenewise.errors import ScenewiseError
from scenewise_trainer.datasets.legend import read_legend


def test_legend_from_a_spreadsheet_is_normalized(tmp_path):
    text = "\ufeffLabel;Value;Note\r\nforêt ; #00FF80;x\r\n;;\r\nsky;007\r\nsky;8\r\n"
    (tmp_path / "legend.csv").write_bytes(text.encode())
    assert read_legend(tmp_path / "legend.csv") == {"#00ff80": "forêt", "7": "sky", "8": "sky"}


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("number,class\n1,a", " value,label"),
        ("value,label\n00ff80,a\n1,b", "line 2: .*'00ff80'.*#00ff80"),
        ("value,label\n1,a\n01,b", "line 3: 1 .*'a'"),
        ("value,label\n1,a\n2,A", "line 3: .*'a'.*'A'"),
        ("value,label\n1,a\n2,", "line 3: `label`"),
        ('value,label\n1,a\n2,"b\n3,c', "line 4: .*quotes"),
        ("value,label\n1,a\n2,a", " 1 .* 2 to 255"),
    ],
)
def test_invalid_legend_is_rejected(tmp_path, text, pattern):
    (tmp_path / "legend.csv").write_text(text)
    with pytest.raises(ScenewiseError, match=rf"legend\.csv.*{pattern}"):
        read_legend(tmp_path / "legend.csv")


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text('019#fF,;"\n ab٣', max_size=40))
def test_arbitrary_text_gives_a_legend_or_a_scenewise_error(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text("value,label\n" + text, "utf-8")
    try:
        assert len({*read_legend(path).values()}) >= 2
    except ScenewiseError as error:
        assert "any.csv" in str(error)
