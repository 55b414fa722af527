"""Each WeightCache here stands for one server: locks on one file conflict even within a process."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hotseat_engine import ModelError
from hotseat_engine.loading.sources.cache import WeightCache

GIB = 1 << 30


def put(cache, name, size, used_at=0, written=True):
    entry = cache.hold(name, "c")
    with cache.downloading(entry):
        cache.make_room(entry, size)
        with (entry / "weights").open("wb") as sparse:
            sparse.truncate(size if written else 0)
    os.utime(entry / "reserved", (used_at, used_at))
    return entry


def present(cache):
    return "".join(name for name in "abcd" if cache.commits(name))


def test_what_has_been_unused_for_longest_goes_first_and_only_as_needed(tmp_path):
    cache = WeightCache(tmp_path, 1000)
    entries = [put(cache, name, 300) for name in "abc"]
    cache.hold_only([])
    for entry, used_at in zip(entries, (2, 1, 3), strict=True):
        os.utime(entry / "reserved", (used_at, used_at))
    put(cache, "d", 300)
    assert present(cache) == "acd"


def test_what_another_server_holds_stays_and_nothing_goes_in_vain(tmp_path):
    ours, theirs = WeightCache(tmp_path, 1000), WeightCache(tmp_path, 1000)
    put(theirs, "a", 600)
    put(theirs, "b", 300, used_at=9)
    theirs.hold_only([("a", "c")])
    with pytest.raises(ModelError, match=r"Raise cache\.size"):
        put(ours, "c", 500)
    assert present(ours).startswith("ab")
    ours.hold_only([])
    put(ours, "d", 400)
    assert present(ours) == "ad"


def test_a_download_under_way_counts_at_its_full_size(tmp_path):
    theirs = WeightCache(tmp_path, 1000)
    put(theirs, "a", 600, written=False)
    with pytest.raises(ModelError, match="models in use"):
        put(WeightCache(tmp_path, 1000), "b", 600)


def test_a_server_that_is_killed_holds_nothing(tmp_path):
    cache = WeightCache(tmp_path, 1000)
    put(cache, "a", 600)
    cache.hold_only([])
    code = (
        "import pathlib, sys; from hotseat_engine.loading.sources.cache import WeightCache\n"
        "cache = WeightCache(pathlib.Path(sys.argv[1])); cache.hold('a', 'c'); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(ModelError):
            put(cache, "b", 600)
        other.kill()
    put(cache, "b", 600)
    assert present(cache) == "b"


def test_a_disk_bounds_the_cache_too_and_keeps_the_tenth_that_a_kubelet_wants(tmp_path, monkeypatch):
    def usage(path):
        return SimpleNamespace(total=2000, free=1300 - sum(file.stat().st_size for file in tmp_path.rglob("weights")))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    cache = WeightCache(tmp_path)
    put(cache, "a", 600)
    with pytest.raises(ModelError, match="The download needs"):
        put(cache, "b", 600)
    cache.hold_only([])
    put(cache, "b", 600)
    assert present(cache) == "b"


def test_with_no_size_the_disk_is_the_limit_and_unused_models_get_half_of_it(tmp_path, monkeypatch):
    def usage(path):
        used = sum(file.stat().st_size for file in tmp_path.rglob("weights"))
        return SimpleNamespace(total=1000 * GIB, free=1000 * GIB - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    cache = WeightCache(tmp_path)
    for name in "abc":
        put(cache, name, 200 * GIB, written=name != "c")
    # The download of c has yet to take its part of the disk.
    with pytest.raises(ModelError, match="has room for 290"):
        put(cache, "d", 300 * GIB)
    with pytest.raises(ModelError, match=r"Raise cache\.size"):
        put(WeightCache(tmp_path, 650 * GIB), "d", 100 * GIB)
    put(cache, "c", 200 * GIB)
    cache.hold_only([("c", "c")])
    put(cache, "d", 40 * GIB)
    assert present(cache) in ("acd", "bcd")


def test_names_that_read_alike_do_not_share_a_folder_and_none_escapes(tmp_path):
    entries = {WeightCache(tmp_path).hold(source, "c") for source in ("a/b", "a-b", "../../a/b", "é" * 999)}
    assert (len(entries), {entry.parent for entry in entries}) == (4, {tmp_path / "models"})
