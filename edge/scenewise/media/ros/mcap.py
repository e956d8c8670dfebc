"""Indexes an MCAP file by scanning its records. See https://mcap.dev/spec.

The summary section at the end is not used, so a file that was never closed is still readable.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from io import SEEK_END, BytesIO
from pathlib import Path
from typing import BinaryIO

from rosbags.rosbag2.storage_mcap import decompress, read_bytes, read_sized, read_string
from rosbags.typesys.msg import normalize_msgtype

from scenewise.errors import BadFrame
from scenewise.media.ros.storage import BagFile, Topic, decompress_message

_MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _MESSAGE_INDEX = range(2, 8)  # opcodes
_RECORD_HEADER = struct.Struct("<BQ")  # opcode, length
_MESSAGE_HEADER = struct.Struct("<H4xQ8x")  # channel ID, log time
_NO_CHUNK = 0  # the chunk offset of a message that is outside any chunk

_MessageIndex = dict[int, bytes]  # by channel ID: packed uint64 pairs of (time_ns, offset)


class McapFile(BagFile):
    """An .mcap file. A message's location is its chunk's offset, and its offset in that chunk."""

    REMEDY = "Copy it again, or repair it with `mcap recover`."

    def load_index(self, path: Path) -> None:
        self._file = self.enter_context(path.open("rb"))
        if self._file.read(len(_MAGIC)) != _MAGIC:
            raise BadFrame("not an MCAP file. Copy it again.")
        self._schema_names = {0: "no schema"}
        self._channels: dict[int, tuple[int, str, str]] = {}  # schema ID, topic, serialization
        self._cached_offset, self._cached_chunk = _NO_CHUNK, BytesIO()
        chunk_indexes: dict[int, _MessageIndex] = {}
        unchunked_index = self._scan_records(self._file, len(_MAGIC), chunk_indexes)
        if self.is_truncated and chunk_indexes:
            chunk_indexes[max(chunk_indexes)] = {}  # the last chunk's index may be incomplete
        # A chunk is decompressed only if it has no index, or may define a channel that is in use.
        undefined_ids = {channel_id for index in chunk_indexes.values() for channel_id in index}
        for offset, index in chunk_indexes.items():
            undefined_ids = {i for i in undefined_ids if not self._is_channel_defined(i)}
            if undefined_ids or not index:
                try:
                    chunk_indexes[offset] = self._scan_records(self._read_chunk(offset), 0, {})
                except Exception:  # each decompressor has its own exception types
                    self.is_truncated |= not index  # indexed messages fail when they are read
        for offset, index in (chunk_indexes | {_NO_CHUNK: unchunked_index}).items():
            for channel_id, pairs in index.items():
                self._add_messages(offset, channel_id, pairs)

    def read_message(self, location: tuple[int, int]) -> bytes:
        chunk_offset, offset = location
        stream = self._file if chunk_offset == _NO_CHUNK else self._read_chunk(chunk_offset)
        stream.seek(offset + 1)  # after the opcode
        return decompress_message(read_sized(stream)[_MESSAGE_HEADER.size :])

    def _scan_records(
        self, stream: BinaryIO, start: int, chunk_indexes: dict[int, _MessageIndex]
    ) -> _MessageIndex:
        """Return the index of the messages that are directly in `stream`, a file or a chunk.

        Also registers its schemas and channels, and adds its chunks to `chunk_indexes` by offset.
        """
        index: dict[int, bytearray] = defaultdict(bytearray)
        opcode, last_chunk_index = None, {}
        with suppress(struct.error):
            for opcode, offset in _iterate_records(stream, start):
                if opcode == _MESSAGE:
                    channel_id, time_ns = _MESSAGE_HEADER.unpack(stream.read(_MESSAGE_HEADER.size))
                    index[channel_id] += struct.pack("<QQ", time_ns, offset)
                elif opcode == _CHUNK:
                    last_chunk_index = chunk_indexes[offset] = _MessageIndex()
                elif opcode == _MESSAGE_INDEX:
                    (channel_id,) = struct.unpack("<H", stream.read(2))
                    last_chunk_index[channel_id] = read_bytes(stream)
                elif opcode == _SCHEMA:
                    (schema_id,) = struct.unpack("<H", stream.read(2))
                    name = read_string(stream)
                    self._schema_names[schema_id] = normalize_msgtype(name) if "/" in name else name
                elif opcode == _CHANNEL:
                    channel_id, schema_id = struct.unpack("<HH", stream.read(4))
                    self._channels[channel_id] = schema_id, read_string(stream), read_string(stream)
                elif opcode == _FOOTER:
                    break
        self.is_truncated |= stream is self._file and opcode != _FOOTER
        return {channel_id: bytes(pairs) for channel_id, pairs in index.items()}

    def _is_channel_defined(self, channel_id: int) -> bool:
        return channel_id in self._channels and self._channels[channel_id][0] in self._schema_names

    def _add_messages(self, chunk_offset: int, channel_id: int, pairs: bytes) -> None:
        """Update `topics`, `image_index` and `start_ns` from one entry of a `_MessageIndex`."""
        messages = list(struct.iter_unpack("<QQ", pairs))
        if messages and self._is_channel_defined(channel_id):
            self.start_ns = min(self.start_ns, min(messages)[0])
            schema_id, name, serialization = self._channels[channel_id]
            topic = self.topics[name] = Topic(self._schema_names[schema_id], serialization)
            if topic.has_images:
                self.image_index[name] += [(ns, (chunk_offset, offset)) for ns, offset in messages]

    def _read_chunk(self, offset: int) -> BinaryIO:
        """Return the decompressed records of the chunk at `offset`. The latest one is cached."""
        if self._cached_offset != offset:
            self._file.seek(offset + _RECORD_HEADER.size)
            size, checksum = struct.unpack("<16xQI", self._file.read(28))
            compression = read_string(self._file)
            records = decompress(read_sized(self._file), compression, size, checksum)
            self._cached_offset, self._cached_chunk = offset, BytesIO(records)
        return self._cached_chunk


def _iterate_records(stream: BinaryIO, offset: int) -> Iterator[tuple[int, int]]:
    """Yield (opcode, offset) of each complete record, with `stream` positioned at its content."""
    size = stream.seek(0, SEEK_END)
    while offset + _RECORD_HEADER.size <= size:
        stream.seek(offset)
        opcode, length = _RECORD_HEADER.unpack(stream.read(_RECORD_HEADER.size))
        end = offset + _RECORD_HEADER.size + length
        if not opcode or end > size:  # a power loss often leaves zeros
            return
        yield opcode, offset
        offset = end
