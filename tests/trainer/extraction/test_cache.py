"""The descriptor cache: corruption, concurrent jobs and eviction."""

import hashlib
import os

import numpy as np
import pytest

from scenewise.common.cache_directory import get_cache_directory
from scenewise.errors import ScenewiseError
from scenewise_trainer.extraction.cache import DescriptorCache

HEADER_BYTES = 44


def make_key(number):
    return hashlib.sha256(str(number).encode()).digest()


def make_value(number):
    return make_key(number) * 100


def write_records(directory, numbers, capacity_gb=1):
    with DescriptorCache(directory, capacity_gb) as cache:
        records = [cache.put(make_key(number), make_value(number)) for number in numbers]
        assert [record.read() for record in records] == list(map(make_value, numbers))


def read_cached_numbers(directory, numbers):
    """Return those of `numbers` that are cached, after checking their values."""
    with DescriptorCache(directory) as cache:
        records = {number: record for number in numbers if (record := cache.get(make_key(number)))}
        assert all(record.read() == make_value(number) for number, record in records.items())
        return list(records)


def backdate_shards(directory):
    for shard in directory.iterdir():
        os.utime(shard, (0, shard.stat().st_mtime - 100))


@pytest.mark.parametrize("seed", range(20))
def test_corrupted_record_is_never_returned_and_can_be_replaced(tmp_path, seed):
    write_records(tmp_path, range(10))
    (shard,) = tmp_path.iterdir()
    data, rng = shard.read_bytes(), np.random.default_rng(seed)
    record_bytes, corrupted_number = len(data) // 10, rng.integers(10)
    offset = record_bytes * corrupted_number
    offset += rng.integers(HEADER_BYTES if seed % 2 else record_bytes)
    truncated = data[:offset]
    zeroed = truncated + bytes(len(data) - offset)
    bit_flipped = truncated + bytes([data[offset] ^ 1]) + data[offset + 1 :]
    shard.write_bytes([truncated, zeroed, bit_flipped][seed % 3])

    cached = set(read_cached_numbers(tmp_path, range(10)))
    assert corrupted_number not in cached and cached >= set(range(corrupted_number))
    write_records(tmp_path, set(range(10)) - cached)
    assert read_cached_numbers(tmp_path, range(10)) == list(range(10))


def test_two_jobs_can_write_concurrently(tmp_path):
    with DescriptorCache(tmp_path) as first, DescriptorCache(tmp_path) as second:
        for number in range(20):
            first.put(make_key(number), make_value(number))
            second.put(make_key(number + 10), make_value(number + 10))
    assert read_cached_numbers(tmp_path, range(40)) == list(range(30))


def test_record_stays_readable_after_another_job_evicts_it(tmp_path):
    write_records(tmp_path, [0])
    with DescriptorCache(tmp_path) as cache:
        record = cache.get(make_key(0))
        backdate_shards(tmp_path)
        write_records(tmp_path, [1], capacity_gb=0)
        assert not list(tmp_path.iterdir())
        assert record.read() == make_value(0)


def test_least_recently_used_shards_are_evicted(tmp_path):
    (tmp_path / "notes.txt").touch()
    for numbers in (range(100), range(100, 200)):
        write_records(tmp_path, numbers, capacity_gb=1e-3)
        backdate_shards(tmp_path)
    read_cached_numbers(tmp_path, range(100))
    backdate_shards(tmp_path)
    write_records(tmp_path, range(200, 350), capacity_gb=1e-3)
    cached = set(read_cached_numbers(tmp_path, range(350)))
    assert cached >= {*range(100), *range(200, 350)} and len(cached) < 350
    assert (tmp_path / "notes.txt").exists()


def test_job_larger_than_the_capacity_succeeds_with_one_warning(tmp_path, caplog):
    write_records(tmp_path, range(1000), capacity_gb=1e-3)
    assert 0.5e6 < sum(shard.stat().st_size for shard in tmp_path.iterdir()) <= 1e6
    assert caplog.text.count("--cache-gb") == 1


def test_unwritable_directory_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ScenewiseError, match=r"file/cache.*SCENEWISE_CACHE"):
        write_records(tmp_path / "file" / "cache", [0])


def test_shard_truncated_during_the_job_is_detected(tmp_path):
    write_records(tmp_path, range(2))
    with DescriptorCache(tmp_path) as cache:
        record = cache.get(make_key(0))
        os.truncate(*tmp_path.iterdir(), 100)
        assert cache.get(make_key(1)) is None
        with pytest.raises(ScenewiseError):
            record.read()


def test_cache_directory_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("SCENEWISE_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, "")
    assert get_cache_directory() == tmp_path / ".cache/scenewise"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert get_cache_directory() == tmp_path / "xdg/scenewise"
    monkeypatch.setenv("SCENEWISE_CACHE", "~/custom")
    assert get_cache_directory() == tmp_path / "custom"
