"""A seeded generator of invalid frame messages, each with one defect."""

import json
import random
import struct

import cv2

from tests.support.loopback import build_jpeg_message, build_raw_message

_INVALID_VALUES = {
    "msg": [None, [], {}, 1.5, True, "x" * 300, "\ud800"],
    "dtype": [None, "float32", "object", "", 8, ["uint8"]],
    "shape": [None, [], [0, 0, 3], [-1, -1], "big", [10**9, 10**9, 3], [1] * 40, [2.0, 3.0], {}],
    "format": ["jpeg2000", "", 3, [], {}, "yuyv", "gray", "x" * 5000],
    "frame": ["7", -1, 1.5, [], 10**30, True, float("nan")],
    "captured_ns": ["now", -5, 1e18, {}, 10**30],
}


def patch_jpeg_size(data, width, height):
    """Return the JPEG `data` with `width` and `height` written into its SOF0 header."""
    offset = data.index(b"\xff\xc0") + 5
    return data[:offset] + struct.pack(">HH", height, width) + data[offset + 4 :]


def generate_malformed_messages(pixels, camera="front", seed=0):
    """Yield, without end, corrupted raw and JPEG messages for the BGR image `pixels`."""
    rng = random.Random(seed)
    header, body = build_raw_message(pixels, camera)
    jpeg = cv2.imencode(".jpg", pixels)[1].tobytes()

    def corrupt_header_field():
        key = rng.choice(list(_INVALID_VALUES))
        fields = json.loads(header) | {key: rng.choice(_INVALID_VALUES[key])}
        return [json.dumps(fields).encode(), body]

    def enlarge_jpeg_header():
        width, height = rng.choices(range(20_000, 65_000), k=2)
        return build_jpeg_message(patch_jpeg_size(jpeg, width, height), camera)

    def truncate(data):
        return data[: rng.randrange(len(data) * 3 // 4)]

    def generate_noise():
        return rng.randbytes(rng.randrange(200))

    builders = [
        *[corrupt_header_field] * 5,
        lambda: [rng.choice([header, body, b""])],
        lambda: [header, body, *(generate_noise() for _ in range(rng.randint(1, 5)))],
        lambda: [body, header],
        lambda: [truncate(header), body],
        lambda: [generate_noise(), body],
        lambda: [rng.choice([b"[]", b"null", b"{}", b"[" * 50_000, b"9" * 9000]), body],
        lambda: [header + b" " * 70_000, body],
        lambda: [header, truncate(body)],
        lambda: [header, body + b"\0" + generate_noise()],
        lambda: build_jpeg_message(generate_noise(), camera),
        lambda: build_jpeg_message(b"\xff\xd8" + generate_noise(), camera),
        lambda: build_jpeg_message(truncate(jpeg), camera),
        lambda: build_jpeg_message(truncate(jpeg) + b"\xff\xd9", camera),
        lambda: build_jpeg_message(truncate(jpeg), f"stranger{rng.random()}"),
        enlarge_jpeg_header,
    ]
    while True:
        yield rng.choice(builders)()
