import cv2
import numpy as np
import pytest

from scenewise.errors import BadFrame
from scenewise.media.images.reader import decode_jpeg, read_image
from scenewise_trainer.datasets.synthetic import draw_landscape
from tests.support.malformed import patch_jpeg_size

SCENE = draw_landscape("field", 0, 320, 240)
PLAIN, RESTARTS = [], [cv2.IMWRITE_JPEG_RST_INTERVAL, 4]
PROGRESSIVE = [cv2.IMWRITE_JPEG_PROGRESSIVE, 1]


def encode_jpeg(options, pixels=SCENE):
    return cv2.imencode(".jpg", pixels, options)[1].tobytes()


def insert_padding_before(marker):
    return lambda data: data.replace(marker, bytes(20) + marker, 1)


def insert_thumbnail(data):
    thumbnail = encode_jpeg(PLAIN, SCENE[:8, :8])
    return data[:2] + b"\xff\xe1" + (len(thumbnail) + 2).to_bytes(2, "big") + thumbnail + data[2:]


BENIGN_EDITS = {
    "unchanged": lambda data: data,
    "padding in the header": insert_padding_before(b"\xff\xdb"),
    "padding before a restart": insert_padding_before(b"\xff\xd3"),
    "padding before the end": insert_padding_before(b"\xff\xd9"),
    "fill bytes": lambda data: data[:-2] + b"\xff\xff" + data[-2:],
    "trailing bytes": lambda data: data + data[len(data) // 2 :],
    "EXIF segment": insert_thumbnail,
}


@pytest.mark.parametrize("options", [PLAIN, RESTARTS, PROGRESSIVE])
@pytest.mark.parametrize("edit", BENIGN_EDITS)
def test_camera_padding_and_metadata_change_no_pixel(options, edit):
    for pixels in (SCENE, np.full_like(SCENE, 128)):
        data = encode_jpeg(options, pixels)
        expected = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
        np.testing.assert_array_equal(decode_jpeg(BENIGN_EDITS[edit](data)).pixels, expected)


@pytest.mark.parametrize("options", [PLAIN, RESTARTS])
@pytest.mark.parametrize("edit", ["unchanged", "padding in the header", "EXIF segment"])
def test_jpeg_with_lost_packet_is_rejected_in_stream_and_file(options, edit, tmp_path):
    intact = BENIGN_EDITS[edit](encode_jpeg(options))
    for start in range(1500, len(intact) - 1402, 499):
        data = intact[:start] + intact[start + 1400 :]
        with pytest.raises(BadFrame, match="corrupted"):
            decode_jpeg(memoryview(data))
    (tmp_path / "a.jpg").write_bytes(data)
    with pytest.raises(BadFrame, match="corrupted"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize(("size", "padding_bytes"), [(8000, 0), (16_000, 10**6)])
def test_false_or_excessive_size_is_rejected_before_decoding(size, padding_bytes, monkeypatch):
    data = patch_jpeg_size(encode_jpeg(PLAIN), size, size) + bytes(padding_bytes)
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(BadFrame, match=f"{size}×{size}"):
        decode_jpeg(data)
