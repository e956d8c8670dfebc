"""Atomic file writes that never overwrite a user's unrelated file. All outputs use this module.

The content goes to a temporary file in the target's directory, which is then renamed.
"""

import errno
import filecmp
import io
import os
import secrets
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from scenewise.errors import ScenewiseError

_CHUNK_BYTES = 2**20
_REMEDY_BY_ERRNO = {
    errno.ENOSPC: "Free some space, or choose another disk.",
    errno.EDQUOT: "Free some space, or choose another disk.",
    errno.EFBIG: "FAT limits a file to 4 GiB, and `ulimit -f` may set a lower limit. "
    "Raise the limit, or choose another disk.",
    errno.ENOENT: "Create its directory, or choose another path.",
    errno.EINVAL: 'FAT and exFAT do not allow \\:*?"<>| in a file name. Choose another name.',
    errno.ENAMETOOLONG: "Choose a shorter name.",
}


@dataclass(frozen=True)
class FileType:
    """A type of file that a writer may overwrite. `matches` tests the content, never the name."""

    description: str  # for error messages, such as "a scenewise model"
    matches: Callable[[Path], bool]


@dataclass(frozen=True)
class ChecksumTrailer:
    """The last bytes of a file: the CRC-32 of all preceding bytes, which reveals any edit."""

    template: bytes  # with one %08x

    def append(self, stream: BinaryIO) -> None:
        """Write the trailer at the current position of `stream`, and truncate after it."""
        stream.write(self._compute_trailer(stream, stream.tell()))
        stream.truncate()

    def verify(self, path: Path) -> bool:
        """Return whether the file ends with the correct trailer for its content."""
        with path.open("rb") as stream:
            length = stream.seek(0, os.SEEK_END) - len(self.template % 0)
            return length > 0 and self._compute_trailer(stream, length) == stream.read()

    def _compute_trailer(self, stream: BinaryIO, length: int) -> bytes:
        """Return the trailer of the first `length` bytes, and leave `stream` after them."""
        stream.seek(0)
        checksum = 0
        for offset in range(0, length, _CHUNK_BYTES):
            checksum = zlib.crc32(stream.read(min(_CHUNK_BYTES, length - offset)), checksum)
        return self.template % checksum


def check_writable(path: Path, replaces: FileType | None = None) -> None:
    """Raise ScenewiseError if `open_atomic(path, replaces)` would fail. Leaves no file behind.

    Call it before a long computation, so that the result is not lost to a bad output path.
    """
    with _translate_os_errors(path):
        _check_replaceable(path, replaces)
        with _open_temp_file(Path(os.path.realpath(path))) as (_, stream):
            stream.write(b"\0")  # a full disk still accepts an empty file
            stream.flush()


def write_atomic(
    path: Path, data: bytes, replaces: FileType | None = None, mode: int = 0o666
) -> None:
    """Write `data` to `path`, by the rules of `open_atomic`."""
    with open_atomic(path, replaces, mode) as stream:
        stream.write(data)


@contextmanager
def open_atomic(
    path: Path, replaces: FileType | None = None, mode: int = 0o666
) -> Iterator[BinaryIO]:
    """Yield a seekable stream. Its content becomes `path` if the `with` block does not raise.

    An existing file is overwritten only if it is empty or of type `replaces`, and the new file
    inherits its owner and permissions. A file that already has the same content is not touched.
    A symbolic link is followed, not replaced. A failed write raises ScenewiseError, even if a
    library inside the block suppressed the OSError.
    """
    with ExitStack() as stack:
        with _translate_os_errors(path):
            old_stat, target = _stat_regular_file(path), Path(os.path.realpath(path))
            temporary_file, stream = stack.enter_context(_open_temp_file(target, mode))
        if old_stat:
            with suppress(OSError):  # FAT has no owners or permissions
                os.fchmod(stream.fileno(), old_stat.st_mode & 0o777)
                os.fchown(stream.fileno(), -1, old_stat.st_gid)
                os.fchown(stream.fileno(), old_stat.st_uid, -1)  # last, because it needs root
        try:
            yield stream
        except Exception:
            if not temporary_file.write_error:  # otherwise that is the root cause, raised below
                raise
        with _translate_os_errors(path):
            stream.close()
            if temporary_file.write_error:
                raise temporary_file.write_error
            if _stat_regular_file(path) and filecmp.cmp(temporary_file.path, target, shallow=False):
                return
            _flush_to_disk(temporary_file.path)
            _check_replaceable(path, replaces)
            temporary_file.path.replace(target)
    with suppress(OSError):  # the rename succeeded, and not every system can fsync a directory
        _flush_to_disk(target.parent)


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to a ScenewiseError that names `path` and a remedy."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDY_BY_ERRNO.get(error.errno or 0, "Choose a path that this user can write.")
        raise ScenewiseError(f"Cannot write {path}: {error.strerror}. {remedy}") from None


class _TemporaryFile(io.FileIO):
    """A new file that records a failed write, which a library may suppress or wrap."""

    def __init__(self, path: Path, mode: int) -> None:
        super().__init__(path, "x+", opener=lambda name, flags: os.open(name, flags, mode))
        self.path = path
        self.write_error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.write_error = error
            raise


@contextmanager
def _open_temp_file(target: Path, mode: int = 0o666) -> Iterator[tuple[_TemporaryFile, BinaryIO]]:
    """Yield a new file in the directory of `target`, and its buffered stream. Delete it on exit."""
    # The name contains the target's, so that characters which the file system rejects fail early.
    path = target.with_name(f".{target.name[:50]}.{secrets.token_hex(6)}.part")
    try:
        file = _TemporaryFile(path, mode)
        stream = io.BufferedRandom(file)
        try:
            yield file, stream
        finally:
            with suppress(OSError):  # it would mask an exception that is already propagating
                stream.close()
    finally:
        with suppress(OSError):
            path.unlink()


def _stat_regular_file(path: Path) -> os.stat_result | None:
    """Return None if `path` does not exist. Raise ScenewiseError if it is not a regular file."""
    try:
        file_stat = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(file_stat.st_mode):
        raise ScenewiseError(f"{path} is a directory or a device. Name a file to write.")
    return file_stat


def _check_replaceable(path: Path, replaces: FileType | None) -> None:
    """Raise ScenewiseError if `path` is read-only, or is neither empty nor of type `replaces`."""
    if not (file_stat := _stat_regular_file(path)):
        return
    if file_stat.st_size and not (replaces and replaces.matches(path)):
        detail = f", and is not {replaces.description}" if replaces else ""
        raise ScenewiseError(f"{path} exists{detail}. Name another file, or delete that one first.")
    if not (file_stat.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise ScenewiseError(f"{path} is read-only. Name another file, or make that one writable.")


def _flush_to_disk(path: Path) -> None:
    file_descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file_descriptor)
    finally:
        os.close(file_descriptor)
