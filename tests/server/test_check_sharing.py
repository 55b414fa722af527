"""`hotseat check` on a list of models."""

import re
import shutil

import pytest
import yaml

from hotseat_engine import preview
from hotseat_engine.loading.prepare import prepare
from hotseat_engine.spec.plan import Machine
from hotseat_engine.spec.shared_plan import for_shared_device
from hotseat_spec.settings import EngineSettings, ModelSettings
from tests.server.test_check import CHAT, command, gpus, llama_70b, number  # noqa: F401
from tests.support.adapters import write_lora
from tests.support.server import manifest


@pytest.fixture
def check(command, tmp_path):  # noqa: F811
    def check(source, entries, *flags, **spec):
        models = [{"name": name, "source": str(source), **fields} for name, fields in entries.items()]
        fields = yaml.safe_load(manifest(source)) | {"spec": {"models": models, **spec}}
        (tmp_path / "many.yaml").write_text(yaml.safe_dump(fields))
        return command(tmp_path / "many.yaml", *flags)

    return check


def sections(output):
    return dict(re.findall(r"^  (\S+):\n((?:    .*\n)+)", output, re.MULTILINE))


def test_each_entry_is_reported_under_its_name_whatever_is_wrong_with_the_others(check, tiny, tmp_path):
    broken = shutil.copytree(tiny, tmp_path / "broken")
    (broken / "config.json").write_text("{")
    entries = {
        "broken": {"source": str(broken)},
        "long": {"checks": [CHAT | {"maxTokens": 250}]},
        "hidden": {"source": "pvc://models/chat"},
        "good": {"adapters": [{"name": "sql", "source": str(write_lora(tmp_path / "sql", tiny))}], "checks": [CHAT]},
        "cuda": {"engine": {"device": "cuda"}},
    }
    code, output = check(tiny, entries)
    found = sections(output)
    assert (code, list(found)) == (1, list(entries))
    assert [text.split()[0] for text in found.values()] == ["error", "error", "unchecked", "model", "model"]
    assert ("sql fits the model" in found["good"], "context length is 256 tokens" in found["long"]) == (True, True)
    assert "For cuda, engine.device is cuda, but" in output
    assert "does not count broken, long and hidden" in output


def test_entries_with_the_same_model_read_it_once(check, tiny, monkeypatch):
    calls = []
    monkeypatch.setattr(preview, "prepare", lambda *arguments: calls.append(arguments) or prepare(*arguments))
    code, output = check(tiny, {f"m{n}": {"aliases": [f"a{n}"], "maxModelLen": 100 + n % 2} for n in range(200)})
    assert (code, len(sections(output)), len(calls)) == (0, 200, 2)
    assert ["101 of the" in text for text in sections(output).values()] == [False, True] * 100


def test_on_a_cpu_the_counts_are_those_of_the_servers_ledger(check, tiny):
    alone = prepare(ModelSettings(source=str(tiny)), EngineSettings(), Machine(2**34, 1)).plan
    plan = for_shared_device(alone, EngineSettings())

    def run(room, *pinned):
        entries = {name: {"pinned": name in pinned} for name in "abc"}
        return check(tiny, entries, "--memory-limit", plan.server_bytes + int((room - 1) * plan.host_bytes))

    code, output = run(3)
    assert (code, "all stay loaded at once" in output, "parked" in output) == (0, True, False)
    assert number(r"it takes (\d+) MiB", output) == pytest.approx(plan.host_bytes / 2**20, abs=1)
    code, output = run(2.99, "a")
    assert (code, "2 of the 3 models can be loaded at once, 1 of them pinned" in output) == (0, True)
    # A parked process takes room too, and this model is little more than its process.
    assert "1 to 2 of the 3 models" in run(2.2)[1]
    code, output = run(2.5, "a", "b")
    assert (code, "c could never load beside the pinned models" in output) == (1, True)
    code, output = run(2.5, "a", "b", "c")
    assert (code, "the pinned models do not fit together" in output) == (1, True)


def test_on_gpus_it_counts_parked_copies_and_names_the_setting_that_takes_the_room(check, llama_70b):  # noqa: F811
    spec = {"engine": {"tensorParallelSize": 4}, "resources": gpus(4)}
    short = {"maxModelLen": 4096, "engine": {"kvCacheMemoryBytes": "1Gi"}}
    entries = {"a": {}, "b": short, "c": short}
    code, output = check(llama_70b, entries, "--gpu", "96Gi", sharing={"hostMemory": "64Gi"}, **spec)
    assert (code, "1 to 2 of the 3 models can be loaded at once" in output) == (0, True)
    assert re.search(r"a takes [67]\d% of the memory, .* Set a smaller engine.kvCacheMemoryBytes", output)
    # Two copies of the weights, and the cache of a, which is almost as large.
    assert number(r"take up to ([\d.]+) GiB on the host", output) == pytest.approx(385, rel=0.05)
    assert "sharing.hostMemory is only 64.0 GiB" in output

    code, output = check(llama_70b, {"a": short | {"pinned": True}, "b": short}, "--memory-limit", "64Gi", **spec)
    assert (code, "H100-NVL is the smallest known GPU" in output, "all stay loaded" in output) == (0, True, True)
    code, output = check(llama_70b, {name: {} for name in "ab"}, "--gpu", "H100", "--memory-limit", "64Gi", **spec)
    assert (code, "not all can stay parked" in output) == (0, True)
