import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from roboc_keras.data import cache


def ones(identity, state=0):
    return cache.cached(identity, state, 1000, lambda: iter([np.ones(500, np.uint8)] * 2))


@pytest.fixture
def entries(tmp_path):
    return lambda: sorted(path for path in (tmp_path / "cache").glob("*/*") if path.name != "lock")


def test_two_loaders_at_once_decode_once():
    calls = []

    def chunks():
        calls.append(1)
        time.sleep(0.1)
        yield np.arange(5)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: cache.cached("a", 0, 5, chunks).tolist(), range(2)))
    assert (results, len(calls)) == ([[0, 1, 2, 3, 4]] * 2, 1)


def test_a_failure_leaves_nothing_behind(entries):
    def chunks():
        yield np.ones(1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("a", 0, 2, chunks)
    assert entries() == []


@pytest.mark.parametrize("length", [0, 50, 600])
def test_a_truncated_entry_is_rebuilt(entries, length):
    ones("a")
    os.truncate(entries()[0], length)
    with pytest.warns(UserWarning, match="damaged, and is rebuilt"):
        assert ones("a").sum() == 1000


@pytest.mark.parametrize("place", [20, 500, -1], ids=["header", "pixels", "checksum"])
def test_an_entry_with_one_flipped_bit_is_rebuilt(entries, place):
    ones("a")
    content = bytearray(entries()[0].read_bytes())
    content[place] ^= 2
    entries()[0].write_bytes(content)
    with pytest.warns(UserWarning, match="damaged, and is rebuilt"):
        assert ones("a").tolist() == [1] * 1000


def test_a_new_state_replaces_the_old_one_and_debris(entries):
    ones("a", 0)
    entries()[0].with_name("killed.partial").touch()
    ones("a", 1)
    assert len(entries()) == 1


def test_past_the_budget_the_longest_unused_go_first(entries, monkeypatch):
    monkeypatch.setattr(cache, "BUDGET_BYTES", 2500)
    first, second = (ones(name).filename for name in "ab")
    os.utime(first, (1, 1)), os.utime(second, (2, 2))
    ones("a"), ones("c")
    assert first in entries()
    assert second not in entries()
    ones("d")
    assert len(entries()) == 3, "entries in use stay, even past the budget"


def test_too_little_disk_is_reported_before_the_work(monkeypatch):
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(OSError, match="ROBOC_CACHE_DIR"):
        ones("a")


@pytest.mark.skipif(os.name == "nt", reason="POSIX permissions")
def test_the_cache_is_private_and_read_only(entries):
    assert not ones("a").flags.writeable
    assert entries()[0].parent.stat().st_mode & 0o077 == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other places")
def test_the_default_place_is_the_system_s_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("ROBOC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cached_value("identity", "state", lambda: 7) == 7
    assert len(list((tmp_path / "roboc_keras" / "decoded-images").glob("*.npy"))) == 1
