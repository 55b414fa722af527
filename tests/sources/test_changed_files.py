"""A file that changes while a model is read fails the load, and one that changes later does nothing."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hotseat_engine import LLM
from hotseat_engine.adapters import read as adapter_reader
from hotseat_engine.decoding.engine import Engine
from hotseat_engine.loading import prepare
from hotseat_engine.loading.weight_loader import WeightLoader
from hotseat_engine.spec import stamps
from tests.support.adapters import write_lora
from tests.support.models import greedy, prepared, write_pooling, write_tiny
from tests.support.quantized import SHAPE, write_quantized
from tests.support.sources import WEIGHTS, failure


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def during(monkeypatch, owner, name, action):
    """Runs the action once, before the next call of that function."""
    original, pending = getattr(owner, name), [action]

    def wrapper(*arguments, **options):
        if pending:
            pending.pop()()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)


def overwrite(file, other):
    with file.open("r+b") as opened:
        opened.write(other.read_bytes())


def overwrite_keeping_mtime(file, other):
    before = file.stat()
    overwrite(file, other)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_by_symlink(file, other):
    copy, before = shutil.copy(other, file.with_name("other")), file.stat()
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    file.unlink()
    file.symlink_to(copy)


def truncate(file, other):
    os.truncate(file, 100)


def remove(file, other):
    file.unlink()


def touch_harmlessly(file):
    before = file.stat().st_ctime_ns
    os.link(file, file.with_name("link"))
    while file.stat().st_ctime_ns == before:
        os.chown(file, -1, file.stat().st_gid)


@pytest.mark.parametrize("change", [overwrite, overwrite_keeping_mtime, swap_by_symlink, truncate, remove])
def test_weights_that_change_during_the_load_fail_it_and_a_retry_works(folder, other_tiny, monkeypatch, change):
    # The file is sampled, as a real one would be. The change comes after a matrix is found and before it is copied.
    monkeypatch.setattr(stamps, "_MAX_WHOLE_BYTES", 10_000)
    during(monkeypatch, WeightLoader, "_upload", lambda: change(folder / WEIGHTS, other_tiny / WEIGHTS))
    error = failure(LLM, folder, device="cpu")
    assert (error.reason, str(folder / WEIGHTS) in str(error), "during the load" in str(error)) == ("BadWeights", 1, 1)
    shutil.copyfile(other_tiny / WEIGHTS, folder / WEIGHTS)
    assert LLM(folder, device="cpu").generate(["Hi"], greedy(2))[0].finish_reason == "length"


@pytest.mark.parametrize(
    "name",
    [
        *("model/config.json", "model/model.safetensors.index.json", "model/model-00002-of-00002.safetensors"),
        *("model/modules.json", "model/1_Pooling/config.json", "model/sentence_bert_config.json"),
        *("tokenizer/tokenizer.json", "tokenizer/chat_template.jinja", "template.jinja"),
    ],
)
def test_any_file_counts_from_the_start_of_preparing(sharded, tiny, tmp_path, monkeypatch, name):
    def append():
        with (tmp_path / name).open("a") as file:
            file.write(" ")

    folder = write_pooling(shutil.copytree(sharded, tmp_path / "model"), {"pooling_mode": "max"})
    (tmp_path / "template.jinja").write_text("{{ messages }}")
    settings = {"tokenizer": str(shutil.copytree(tiny, tmp_path / "tokenizer"))}
    settings["chat_template"] = str(tmp_path / "template.jinja")
    ready = prepared(folder, **settings)
    during(monkeypatch, prepare, "config_for", append)
    for error in (failure(prepared, folder, **settings), failure(Engine, ready)):
        assert (error.reason, str(error).startswith(f"{tmp_path / name} ")) == ("BadWeights", True)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("sharded"), shard_size="200KB")


def test_a_chown_or_a_hard_link_fails_neither_a_load_nor_a_rollback(folder, monkeypatch):
    ready = prepared(folder)
    during(monkeypatch, WeightLoader, "_upload", lambda: touch_harmlessly(folder / WEIGHTS))
    Engine(ready).close()
    assert (folder / "link").exists()
    assert ready.files_intact()


def test_a_rollback_needs_only_the_weights(folder, other_tiny):
    ready = prepared(folder)
    (folder / "chat_template.jinja").write_text("{% broken")
    assert ready.files_intact()
    Engine(ready.for_reloading()).close()
    overwrite_keeping_mtime(folder / WEIGHTS, other_tiny / WEIGHTS)
    assert not ready.files_intact()


def test_another_host_may_have_a_copy_but_no_other_weights(folder, tiny, other_tiny):
    theirs = prepared(folder).for_reloading().file_stamps
    shutil.copyfile(tiny / WEIGHTS, folder / WEIGHTS)
    stamps.check_unchanged(stamps.stamp_copies(theirs))
    shutil.copyfile(other_tiny / WEIGHTS, folder / WEIGHTS)
    assert "is not the file that rank 0 has checked" in str(failure(stamps.stamp_copies, theirs))


@pytest.mark.parametrize("change", [overwrite_keeping_mtime, truncate])
def test_an_adapter_that_changes_while_it_is_read(tiny, tmp_path, monkeypatch, change):
    llm, name = LLM(tiny, device="cpu"), "adapter_model.safetensors"
    one, other = (write_lora(tmp_path / str(seed), tiny, seed) for seed in range(2))
    during(monkeypatch, adapter_reader, "convert", lambda: change(one / name, other / name))
    error = failure(llm.load_adapter, "a", one)
    assert (error.reason, "changed during the load" in str(error), llm.adapters) == ("BadAdapter", True, [])


def test_a_folder_on_a_failing_disk_is_not_called_missing(folder, monkeypatch):
    def stat(path, **options):
        if path.is_relative_to(broken):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return original(path, **options)

    original = Path.stat
    monkeypatch.setattr(Path, "stat", stat)
    for broken in (folder, folder / WEIGHTS):  # noqa: B007
        error = failure(prepared, folder)
        assert (error.reason, os.strerror(errno.ESTALE) in str(error)) == ("FileSystemError", True)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("kind", ["floats", "gptq", "fp8", "pickle", "olmo2"])
def test_an_engine_that_serves_maps_no_file(tmp_path, kind):
    folder = write_tiny(tmp_path / "model", "olmo2" if kind == "olmo2" else "llama", **SHAPE)
    if kind in ("gptq", "fp8"):
        folder, _ = write_quantized(folder, tmp_path, kind)
    if kind == "pickle":
        torch.save(load_file(folder / WEIGHTS), folder / "pytorch_model.bin")
        (folder / WEIGHTS).unlink()
    engine = Engine(prepared(folder, allow_pickle=True))
    assert not [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    engine.close()
