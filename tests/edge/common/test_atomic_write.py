import errno
import os
import re
import resource
import stat
from contextlib import contextmanager, suppress

import pytest

from scenewise.common.atomic_write import (
    ChecksumTrailer,
    FileType,
    check_writable,
    open_atomic,
    write_atomic,
)
from scenewise.errors import ScenewiseError
from scenewise.transport.keys import CurveKeys, generate_keys

OUTPUT_TYPE = FileType("a test output", lambda path: path.read_bytes().startswith(b"head"))


@pytest.fixture
def path(tmp_path):
    """An existing file of OUTPUT_TYPE."""
    (path := tmp_path / "é.out").write_bytes(b"head, old")
    return path


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: the kernel rejects a longer file, at the same system calls."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_stream_is_seekable_and_target_changes_only_on_exit(path):
    with path.open("rb") as reader:
        with open_atomic(path, OUTPUT_TYPE) as stream:
            stream.write(b"????, new")
            stream.seek(0)
            stream.write(b"head")
            stream.flush()
            assert path.read_bytes() == b"head, old"
        assert reader.read() == b"head, old"
    assert read_files(path.parent) == {path.name: b"head, new"}


def test_file_is_synced_before_rename_and_directory_after(path, monkeypatch):
    calls = []
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append((os.fstat(fd), path.read_bytes())))
    write_atomic(path, b"head, newer", OUTPUT_TYPE)
    (file_stat, before), (directory_stat, after) = calls
    assert (file_stat.st_size, before) == (11, b"head, old")
    assert os.path.samestat(directory_stat, path.parent.stat()) and after == b"head, newer"


@pytest.mark.parametrize("replaces", [None, OUTPUT_TYPE])
def test_unrelated_file_is_not_overwritten_unless_identical_or_empty(path, replaces):
    path.write_bytes(b"userdata")
    with pytest.raises(ScenewiseError, match=path.name):
        check_writable(path, replaces)
    with pytest.raises(ScenewiseError, match=path.name):
        write_atomic(path, b"head, 8b", replaces)
    write_atomic(path, b"userdata", replaces)
    assert read_files(path.parent) == {path.name: b"userdata"}

    path.write_bytes(b"")  # as `mktemp` creates it
    check_writable(path, replaces)
    write_atomic(path, b"head", replaces)
    assert read_files(path.parent) == {path.name: b"head"}


def test_unrelated_file_created_during_write_is_not_overwritten(path):
    path.unlink()
    with pytest.raises(ScenewiseError, match=path.name), open_atomic(path, OUTPUT_TYPE) as stream:
        stream.write(b"head")
        path.write_bytes(b"userdata")
    assert read_files(path.parent) == {path.name: b"userdata"}


@pytest.mark.parametrize("error", [KeyboardInterrupt, BrokenPipeError, ZeroDivisionError])
def test_caller_exception_propagates_and_removes_temporary_file(path, error):
    with pytest.raises(error), open_atomic(path, OUTPUT_TYPE) as stream:
        stream.write(b"head, half")
        raise error
    assert read_files(path.parent) == {path.name: b"head, old"}


@pytest.mark.parametrize("size", [200, 2**20])  # smaller and larger than the write buffer
@pytest.mark.parametrize("error_handling", ["propagate", "suppress", "replace"])
def test_full_disk_is_reported_and_old_file_is_preserved(path, size, error_handling):
    with (
        pytest.raises(ScenewiseError, match=f"{path.name}: {os.strerror(errno.EFBIG)}.*ulimit"),
        limit_file_size(100),
        open_atomic(path, OUTPUT_TYPE) as stream,
    ):
        with suppress(*() if error_handling == "propagate" else (OSError,)):
            stream.write(bytes(size))
        if error_handling == "replace" and size > 200:
            raise RuntimeError
    assert read_files(path.parent) == {path.name: b"head, old"}


def test_check_writable_detects_full_disk(tmp_path):
    with pytest.raises(ScenewiseError, match=os.strerror(errno.EFBIG)), limit_file_size(0):
        check_writable(tmp_path / "a")
    assert not read_files(tmp_path)


def test_symlink_is_followed_and_preserved(path, tmp_path):
    (link := tmp_path / "link").symlink_to(path.name)
    write_atomic(link, b"userdata", OUTPUT_TYPE)
    assert link.is_symlink() and path.read_bytes() == b"userdata"
    with pytest.raises(ScenewiseError, match=re.escape(str(link))):
        write_atomic(link, b"head", OUTPUT_TYPE)
    path.unlink()
    write_atomic(link, b"head")
    assert link.is_symlink() and path.read_bytes() == b"head"


def test_permissions_are_inherited_and_read_only_file_is_preserved(path):
    path.chmod(0o640)
    write_atomic(path, b"head, new", OUTPUT_TYPE)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o444)
    with pytest.raises(ScenewiseError, match="read-only"):
        write_atomic(path, b"head, newer", OUTPUT_TYPE)


def test_file_system_needs_no_permissions_or_hard_links(path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    for name in ("fchmod", "fchown", "link"):
        monkeypatch.setattr(os, name, raise_permission_error)
    write_atomic(path, b"head, new", OUTPUT_TYPE)
    assert path.read_bytes() == b"head, new"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (".", "directory"),
        ("pipe", "device"),
        ("missing/a", os.strerror(errno.ENOENT)),
        ("pipe/a", os.strerror(errno.ENOTDIR)),
        ("loop", os.strerror(errno.ELOOP)),
        pytest.param("a" * 300, os.strerror(errno.ENAMETOOLONG), id="long name"),
    ],
)
def test_invalid_path_error_names_path_and_cause(tmp_path, name, cause):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for function in (check_writable, lambda path: write_atomic(path, b"head")):
        with pytest.raises(ScenewiseError, match=f"{re.escape(str(tmp_path / name))}.*{cause}"):
            function(tmp_path / name)


@pytest.mark.parametrize("name", ["a" * 255, "🚁" * 63], ids=["ascii", "emoji"])
def test_name_of_maximum_length_is_writable(tmp_path, name):
    write_atomic(tmp_path / name, b"head")
    assert read_files(tmp_path) == {name: b"head"}


def test_failed_key_generation_leaves_no_files_and_can_be_retried(tmp_path):
    generate_keys(tmp_path, [])
    (conflicting_path := tmp_path / "laptop/server.key").parent.mkdir()
    conflicting_path.write_bytes(b"another vehicle's")
    before = read_files(tmp_path)
    with pytest.raises(ScenewiseError, match=r"laptop/server\.key"):
        generate_keys(tmp_path, ["laptop"])
    assert read_files(tmp_path) == before
    conflicting_path.unlink()
    generate_keys(tmp_path, ["laptop"])
    authorized_keys = CurveKeys.read(tmp_path / "vehicle").clients
    assert CurveKeys.read(tmp_path / "laptop").public in authorized_keys


def test_key_is_not_replaced_after_client_directory_is_moved(tmp_path):
    generate_keys(root := tmp_path / "keys", ["laptop"])
    moved_directory = (root / "laptop").rename(tmp_path / "moved")
    with pytest.raises(ScenewiseError, match="'laptop'"):
        generate_keys(root, ["laptop"])
    assert CurveKeys.read(moved_directory).public in CurveKeys.read(root / "vehicle").clients


@pytest.mark.parametrize("length", [1, 2**20, 2**21 + 5])
def test_checksum_trailer_covers_every_chunk(tmp_path, length):
    trailer, path = ChecksumTrailer(b"#%08x"), tmp_path / "checked"
    with open_atomic(path) as stream:
        stream.write(b"a" * length)
        trailer.append(stream)
    assert trailer.verify(path)
    original = path.read_bytes()
    for index in (0, length - 1):
        path.write_bytes(original[:index] + b"b" + original[index + 1 :])
        assert not trailer.verify(path)
