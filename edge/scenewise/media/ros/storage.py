"""Random access to the image messages in one file of a ROS recording.

`rosbags` only iterates over a bag from its start, and only if the bag is complete. Training needs
single messages from any position, even after a power loss, so this module uses each file's index.
"""

import shutil
import sqlite3
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from rosbags import rosbag1
from rosbags.rosbag2.storage_mcap import zstd  # the standard library's module, or its backport

from scenewise.errors import BadFrame

_IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_ZSTD_SIGNATURE = b"\x28\xb5\x2f\xfd"


class Topic(NamedTuple):
    message_type: str
    serialization: str

    @property
    def has_images(self) -> bool:
        return self.message_type in _IMAGE_TYPES and self.serialization in ("ros1", "cdr")


class BagFile(ExitStack):
    """One file of a recording. A subclass implements each storage format."""

    REMEDY = "Copy it again."

    def __init__(self) -> None:
        super().__init__()
        self.topics: dict[str, Topic] = {}
        # By topic: (time_ns, location) of each image, in file order. Locations are format-specific.
        self.image_index: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        self.start_ns = 2**64  # of the first message on any topic
        self.is_truncated = False

    def load_index(self, path: Path) -> None:
        """Open `path`, and set `topics`, `image_index`, `start_ns` and `is_truncated`."""
        raise NotImplementedError

    def read_message(self, location: Any) -> bytes:
        """Return the serialized message at a `location` from `image_index`."""
        raise NotImplementedError

    def load_compressed_index(self, path: Path) -> None:
        """Call `load_index` on a decompressed copy of a zstd file, which is unlinked once open."""
        with TemporaryDirectory() as directory:
            copy = Path(directory, "decompressed")
            with zstd.open(path) as source, copy.open("wb") as destination:
                try:
                    shutil.copyfileobj(source, destination)
                except EOFError:
                    self.is_truncated = True
            self.load_index(copy)


class Ros1File(BagFile):
    """A ROS 1 .bag file. A message's location is its connection and its index entry."""

    REMEDY = "Copy it again, or repair it with `rosbag reindex`."

    def load_index(self, path: Path) -> None:
        try:
            self._reader = reader = self.enter_context(rosbag1.Reader(path))
        except rosbag1.ReaderError as error:
            if "encryption" in str(error):
                raise BadFrame("it is encrypted. Decrypt it with `rosbag decrypt`.") from None
            if "index" in str(error):
                raise BadFrame(f"truncated, or its index is missing. {self.REMEDY}") from None
            raise
        self.start_ns = reader.start_time
        for connection in reader.connections:  # one for each publisher
            topic = self.topics[connection.topic] = Topic(connection.msgtype, "ros1")
            if topic.has_images:
                for entry in reader.indexes[connection.id]:
                    self.image_index[connection.topic].append((entry.time, (connection, entry)))
        for images in self.image_index.values():
            images.sort(key=lambda image: (image[1][1].chunk_pos, image[1][1].offset))

    def read_message(self, location: tuple[Any, Any]) -> bytes:
        connection, entry = location
        self._reader.indexes = {connection.id: [entry]}  # otherwise it scans from the start
        return next(self._reader.messages([connection]))[2]


class SqliteFile(BagFile):
    """A ROS 2 .db3 file. A message's location is its row ID."""

    REMEDY = "Copy it again, or repair it with sqlite3's `.recover`."

    def load_index(self, path: Path) -> None:
        # A recorder that was killed leaves its last messages in a write-ahead log.
        has_log = Path(f"{path.resolve()}-wal").exists()
        uri = f"{path.resolve().as_uri()}?{'mode=ro' if has_log else 'immutable=1'}"
        self._db = db = self.enter_context(closing(sqlite3.connect(uri, uri=True)))
        db.execute("PRAGMA writable_schema = ON")  # accepts a file shorter than its header states
        image_topics, query = {}, "SELECT id, name, type, serialization_format FROM topics"
        for topic_id, name, *fields in db.execute(query):
            topic = self.topics[str(name)] = Topic(*map(str, fields))  # corruption can alter types
            if topic.has_images:
                image_topics[topic_id] = str(name)
        query = "SELECT id, topic_id, timestamp FROM messages"
        try:
            for row_id, topic_id, time_ns in db.execute(query):
                self.start_ns = min(self.start_ns, time_ns)
                if topic_id in image_topics:
                    self.image_index[image_topics[topic_id]].append((int(time_ns), row_id))
        except sqlite3.DatabaseError:
            self.is_truncated = True

    def read_message(self, location: int) -> bytes:
        query = "SELECT data FROM messages WHERE id = ?"
        return decompress_message(self._db.execute(query, [location]).fetchone()[0])


def decompress_message(message: bytes) -> bytes:
    """Undo ROS 2's per-message compression, if any. An uncompressed message starts with byte 0."""
    return zstd.decompress(message) if message.startswith(_ZSTD_SIGNATURE) else message
