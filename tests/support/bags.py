"""Writes small ROS recordings with `rosbags`.

A message is a pair: its type, and either a dict of its fields or its serialized bytes.
A row is (time_s, topic, message).
"""

from functools import cache

import cv2
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

START_NS = 1_790_000_000 * 10**9
IMAGE_TYPE, COMPRESSED_IMAGE_TYPE = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
TEXT_MESSAGE = "std_msgs/msg/String", {"data": "armed"}


@cache
def _load_typestore(is_ros1):
    return get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_JAZZY)


def build_image_message(pixels, encoding="bgr8", padding=0, **fields):
    """Return an `Image` with `padding` extra bytes in each row. `fields` override its fields."""
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8)
    rows = np.pad(rows, [(0, 0), (0, padding)], constant_values=201)
    return IMAGE_TYPE, {
        "height": len(pixels),
        "width": pixels.shape[1],
        "encoding": encoding,
        "is_bigendian": int(pixels.dtype.byteorder == ">"),
        "step": rows.shape[1],
        "data": rows.ravel(),
    } | fields


def build_compressed_message(pixels, format="png", suffix=".png"):
    """Return a `CompressedImage`. `suffix` selects the encoder; `format` is only the field."""
    data = cv2.imencode(suffix, pixels)[1].ravel()
    return COMPRESSED_IMAGE_TYPE, {"format": format, "data": data}


def serialize_message(message, is_ros1):
    (message_type, fields), store = message, _load_typestore(is_ros1)
    if isinstance(fields, bytes):
        return fields
    if message_type in (IMAGE_TYPE, COMPRESSED_IMAGE_TYPE):
        stamp = store.types["builtin_interfaces/msg/Time"](7, 0)  # differs from the receive time
        header = store.types["std_msgs/msg/Header"](*[0] * is_ros1, stamp, "camera")
        fields = fields | {"header": header}
    serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    return bytes(serialize(store.types[message_type](**fields), message_type))


def build_camera_rows(messages, topic="/camera", fps=10, start_s=0):
    return [(start_s + index / fps, topic, message) for index, message in enumerate(messages)]


def write_bag(path, rows, storage="SQLITE3", compression=None, by_time=True):
    """Write a ROS 1 bag if `path` ends in .bag, or else a ROS 2 bag directory.

    The rows are sorted by time, unless `by_time` is false.
    """
    if is_ros1 := path.suffix.lower() == ".bag":
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
        if compression:
            mode = rosbag2.CompressionMode[compression]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    connections, typestore = {}, _load_typestore(is_ros1)
    with writer:
        for time_s, topic, message in sorted(rows, key=lambda row: row[0]) if by_time else rows:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message[0], typestore=typestore)
            time_ns = START_NS + round(time_s * 1e9)
            writer.write(connections[topic], time_ns, serialize_message(message, is_ros1))
    return path


def write_bag_file(path, rows):
    """Write a single .bag, .db3 or .mcap file, without a directory or metadata."""
    if path.suffix.lower() == ".bag":
        return write_bag(path, rows)
    storage = "MCAP" if path.suffix.lower() == ".mcap" else "SQLITE3"
    directory = write_bag(path.with_name(".written"), rows, storage)
    (directory / "metadata.yaml").unlink()
    next(directory.iterdir()).rename(path)
    directory.rmdir()
    return path
