"""A key-value store on disk for descriptors. It is also a job's working store, which bounds memory.

Each process appends checksummed records to its own shard files. So jobs share a directory without
locks, and a record that a killed job left incomplete is never read.
"""

import contextlib
import logging
import os
import resource
import secrets
import struct
import tempfile
import time
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

from scenewise.errors import ScenewiseError

log = logging.getLogger(__name__)

DEFAULT_CAPACITY_GB = 20.0
_MAX_SHARD_BYTES = 2**26
_HEADER = struct.Struct("<32sQI")  # key, length, CRC-32 of the key and the data


class CacheRecord(NamedTuple):
    """A stored value. It is readable until the cache closes, even if its shard is evicted."""

    file: BinaryIO
    offset: int
    length: int

    def read(self, length: int | None = None) -> bytes:
        """Return the whole value, or its first `length` bytes."""
        length = self.length if length is None else length
        if len(data := os.pread(self.file.fileno(), length, self.offset)) < length:
            raise ScenewiseError("The descriptor cache was truncated during the job. Run it again.")
        return data


class DescriptorCache(contextlib.ExitStack):
    """A context manager. Above `capacity_gb`, it deletes the least recently used shards."""

    def __init__(self, directory: Path, capacity_gb: float = DEFAULT_CAPACITY_GB) -> None:
        super().__init__()
        with contextlib.suppress(ValueError, OSError):  # each shard in use stays open
            hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._directory, self._capacity_bytes = directory, capacity_gb * 1e9
        self._shard_bytes = min(_MAX_SHARD_BYTES, self._capacity_bytes / 16)
        self._open_time_s = time.time() - 1  # file times can be coarser than the clock
        self._readers: dict[Path, BinaryIO] = {}
        self._writer: BinaryIO | None = None
        self._is_full = False
        # Each key's stored copies, as (shard, offset, length, checksum).
        self._index: dict[bytes, list[tuple[Path, int, int, int]]] = {}
        self._new_records: dict[bytes, CacheRecord] = {}
        for shard in directory.glob("*.shard"):
            with contextlib.suppress(OSError):  # just evicted, or owned by another user
                self._index_shard(shard)

    def get(self, key: bytes) -> CacheRecord | None:
        """Return the record of `key`, or None if there is none with a valid checksum."""
        if key in self._new_records:
            return self._new_records[key]
        for shard, offset, length, checksum in self._index.get(key, ()):
            with contextlib.suppress(OSError, ScenewiseError):
                record = CacheRecord(self._get_reader(shard), offset, length)
                if zlib.crc32(record.read(), zlib.crc32(key)) == checksum:
                    return record
        return None

    def put(self, key: bytes, data: bytes) -> CacheRecord:
        """Store `data` under the 32-byte `key`, and return its record."""
        try:
            file = self._get_writer()
            file.write(_HEADER.pack(key, len(data), zlib.crc32(data, zlib.crc32(key))))
            record = CacheRecord(file, file.tell(), len(data))
            file.write(data)
            file.flush()
        except OSError as error:
            raise ScenewiseError(
                f"Cannot write to the descriptor cache {self._directory}: {error.strerror}. "
                "Set SCENEWISE_CACHE to a writable directory that has free space."
            ) from None
        self._new_records[key] = record
        return record

    def _index_shard(self, shard: Path) -> None:
        """Add the records of `shard` to the index, from their headers only."""
        with shard.open("rb", buffering=0) as file:
            size, offset = os.fstat(file.fileno()).st_size, 0
            while offset + _HEADER.size <= size:
                header = os.pread(file.fileno(), _HEADER.size, offset)
                key, length, checksum = _HEADER.unpack(header)
                offset += _HEADER.size + length
                if offset > size or not any(key):  # truncated, or zeroed by a power loss
                    break
                self._index.setdefault(key, []).append((shard, offset - length, length, checksum))

    def _get_reader(self, shard: Path) -> BinaryIO:
        """Return `shard`, open for reading. Opening it marks it as recently used."""
        if shard not in self._readers:
            self._readers[shard] = self.enter_context(shard.open("rb"))
            with contextlib.suppress(OSError):  # another user's shard is still readable
                os.utime(shard)
        return self._readers[shard]

    def _get_writer(self) -> BinaryIO:
        """Return the shard to append to, or a temporary file if the cache is full."""
        if self._writer and (self._is_full or self._writer.tell() < self._shard_bytes):
            return self._writer
        self._directory.mkdir(parents=True, exist_ok=True)
        self._is_full = not self._evict_shards()
        if self._is_full:
            log.warning(
                "The descriptor cache %s is full at %g GB. This job's remaining descriptors are "
                "stored only until it ends. Raise --cache-gb to keep them.",
                self._directory,
                self._capacity_bytes / 1e9,
            )
            file: BinaryIO = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        else:
            file = (self._directory / f"{secrets.token_hex(8)}.shard").open("x+b")
        self._writer = self.enter_context(file)
        return file

    def _evict_shards(self) -> bool:
        """Delete the least recently used shards until two new ones fit. Return whether they do.

        Shards that were used since this cache opened are kept.
        """
        shards = []
        for shard in self._directory.glob("*.shard"):
            with contextlib.suppress(OSError):
                shards.append((shard.stat().st_mtime, shard.stat().st_size, shard))
        excess = sum(size for _, size, _ in shards) + 2 * self._shard_bytes - self._capacity_bytes
        for last_use_s, size, shard in sorted(shards):
            if excess > 0 and last_use_s < self._open_time_s:
                with contextlib.suppress(OSError):
                    shard.unlink()
                    excess -= size
        return excess < 0
