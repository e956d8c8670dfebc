import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scenewise.errors import BadFrame
from scenewise.imaging.frame import Frame
from scenewise.media.images.reader import decode_jpeg
from scenewise.transport.frame_message import MAX_FRAME_BYTES, FrameMessage
from tests.support.loopback import build_raw_message
from tests.support.malformed import generate_malformed_messages

SHAPES = {  # of a frame that is 6 pixels wide and 8 high
    "bgr": (8, 6, 3),
    "rgb": (8, 6, 3),
    "bgra": (8, 6, 4),
    "gray": (8, 6),
    "i420": (12, 6),
    "nv12": (12, 6),
    "yuyv": (8, 6, 2),
}


def generate_noise(shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def unpack_parts(parts):
    return FrameMessage.unpack([memoryview(part).cast("B") for part in parts])


@pytest.mark.parametrize("format", SHAPES)
def test_raw_frame_round_trips_with_documented_header(format):
    pixels = generate_noise(SHAPES[format])[::-1]
    parts = FrameMessage("front", Frame(pixels, format), 7, 99).pack()
    assert json.loads(parts[0]) == {
        "msg": "front",
        "dtype": "uint8",
        "shape": list(SHAPES[format]),
        "format": format,
        "frame": 7,
        "captured_ns": 99,
    }
    message = unpack_parts(parts)
    assert (message.camera, message.frame, message.captured_ns) == ("front", 7, 99)
    assert (message.payload.format, message.payload.width, message.payload.height) == (format, 6, 8)
    assert message.payload.pixels.tobytes() == pixels.tobytes()


@pytest.mark.parametrize("format", SHAPES)
def test_every_format_packs_as_jpeg(format):
    parts = FrameMessage("front", Frame(generate_noise(SHAPES[format]), format)).pack(85)
    assert decode_jpeg(unpack_parts(parts).payload).pixels.shape == (8, 6, 3)


def test_integer_camera_name_becomes_string():
    assert unpack_parts(build_raw_message(generate_noise((4, 4)), 3)).camera == "3"


def test_size_limit_accepts_8k_and_rejects_larger_payload():
    header = {"msg": "a", "dtype": "uint8", "shape": [4320, 7680, 4]}
    parts = [json.dumps(header).encode(), np.zeros(header["shape"], np.uint8)]
    assert unpack_parts(parts).payload.width == 7680
    with pytest.raises(BadFrame, match=f"{MAX_FRAME_BYTES:,}"):
        unpack_parts([b'{"msg": "a"}', np.zeros(MAX_FRAME_BYTES + 1, np.uint8)])


def test_malformed_messages_raise_short_errors_and_print_nothing(capfd):
    for parts in islice(generate_malformed_messages(generate_noise((32, 32, 3))), 3000):
        with pytest.raises(BadFrame) as error:
            unpack_parts(parts).decode_frame()
        assert len(str(error.value)) < 400
    assert capfd.readouterr().err == ""


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 13)
    | st.floats()
    | st.sampled_from(["uint8", *SHAPES]),
    st.lists,
    max_leaves=4,
)


@pytest.mark.slow
@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(["msg", "dtype", "shape", "format", "frame"]), JSON_VALUES))
def test_any_header_gives_complete_frame_or_bad_frame_error(overrides):
    header = {"msg": "a", "dtype": "uint8", "shape": [6, 2]} | overrides
    try:
        message = unpack_parts([json.dumps(header).encode(), bytes(12)])
    except BadFrame:
        return
    assert isinstance(message.camera, str)
    assert message.payload.pixels.size == 12


def test_loop_index_is_read_only_from_its_prefixed_key():
    header, pixels = FrameMessage("front", Frame(np.zeros((2, 2), np.uint8)), loop_index=3).pack()
    assert unpack_parts([header, pixels]).loop_index == 3
    assert unpack_parts([header.replace(b"scenewise_loop", b"loop"), pixels]).loop_index == 0
