"""`hotseat check`, called in this process, which has imported torch already."""

import io
import json
import math
import re
import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file

from hotseat_engine import ModelError
from hotseat_engine.loading.prepare import prepare
from hotseat_engine.preview import Outlines
from hotseat_engine.spec.plan import Machine
from hotseat_server.cli.arguments import make_parser
from hotseat_server.cli.check import run
from hotseat_spec.settings import EngineSettings, ModelSettings
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.chats import UNREAD_CALLS
from tests.support.embedders import write_tiny_embedder, write_tiny_reranker
from tests.support.hub import FaultyHub
from tests.support.models import change_config, write_tiny
from tests.support.quantized import FORMATS, SHAPE, write_quantized
from tests.support.server import manifest

GIB = 2**30
WEIGHTS = "model.safetensors"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "expect": "Paris"}
NO_CHAT = {"chatTemplate": "none"}
REFUSES_HI = "{{ raise_exception('Not that') if messages[-1].content == 'Hi' else messages[-1].content }}"


@pytest.fixture
def command(capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            run(make_parser().parse_args(["check", *map(str, arguments)]))
        return ended.value.code, "".join(capsys.readouterr())

    return command


@pytest.fixture
def check(command, tmp_path):
    def check(source, *flags, model=(), **spec):
        (tmp_path / "chat.yaml").write_text(manifest(source, model, **spec))
        return command(tmp_path / "chat.yaml", *flags)

    return check


@pytest.fixture
def hub(tiny, monkeypatch):
    with FaultyHub(tiny) as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield hub


@pytest.fixture
def bucket(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    return s3


@pytest.fixture(scope="module")
def llama_70b(tiny, tmp_path_factory):
    """One file of 141 GB, of which only the header is on the disk."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("large") / "70b")
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    shape |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(change_config(folder, **shape)))
    entries, size = {}, 0
    for name, weight in model.named_parameters():
        entries[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [size, size + 2 * weight.numel()]}
        size += 2 * weight.numel()
    header = json.dumps(entries).encode()
    with (folder / WEIGHTS).open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    yield folder
    shutil.rmtree(folder)


def gpus(count):
    return {"limits": {"nvidia.com/gpu": count}}


def number(pattern, output):
    return float(re.search(pattern, output)[1].replace(",", ""))


def served(folder, machine, model=(), **engine):
    return prepare(ModelSettings(source=str(folder), **dict(model)), EngineSettings(**engine), machine).plan


def test_every_file_and_manifest_is_reported_and_the_worst_decides(command, tmp_path, monkeypatch):
    (tmp_path / "team").mkdir()
    (tmp_path / "team/two.yml").write_text(f"{manifest('a/b')}---\nkind: Secret\n---\n{manifest('a/b', replica=2)}")
    (tmp_path / "broken.yaml").write_text("a: [")
    (tmp_path / ".hidden.yaml").write_text("a: [")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(manifest("s3://").encode("utf-16"))))
    code, output = command(tmp_path, "-", tmp_path / "absent.yaml", "--offline")
    assert (code, output.splitlines()[-1]) == (1, "1 ok, 4 failed")
    for words in ("did you mean replicas?", "not valid YAML", "must name a claim or a bucket", "No such file"):
        assert words in output


def test_no_manifest_at_all_does_not_pass(command, tmp_path):
    assert command(tmp_path)[0] == 3


def test_offline_asks_nobody(check, hub):
    assert (check("org/tiny", "--offline")[0], hub.tokens) == (0, set())
    assert check("org/tiny", "--offline", engine={"device": "cuda"})[0] == 1


@pytest.mark.parametrize(
    ("engine", "count", "code"),
    [
        ({"backend": "cpu"}, 1, 1),
        ({"backend": "cpu"}, 0, 0),
        ({"backend": "cpu", "device": "cpu"}, 1, 0),
        ({"backend": "triton"}, 0, 1),
        ({"backend": "triton"}, 1, 0),
        ({"backend": "triton", "device": "cpu"}, 1, 1),
    ],
)
def test_a_back_end_must_suit_the_device(check, engine, count, code):
    got, output = check("org/tiny", "--offline", engine=engine, resources=gpus(count))
    assert (got, "spec.engine.backend is" in output) == (code, code == 1)


@pytest.mark.parametrize(("name", "hint"), [("A100", "A100-40GB or A100-80GB"), ("24", "such as 24Gi"), ("0G", "size")])
def test_a_gpu_that_is_not_known(check, name, hint):
    code, output = check("org/tiny", "--gpu", name)
    assert (code, hint in output) == (2, True)


def test_a_large_model_gets_the_servers_own_context_on_several_gpus(check, llama_70b):
    engine = {"tensorParallelSize": 2, "pipelineParallelSize": 2}
    code, output = check(llama_70b, "--gpu", "nvidia l40s", "--gpu", "80Gi", engine=engine, resources=gpus(4))
    assert (code, "70.6B parameters" in output, "131.4 GiB in bfloat16" in output) == (0, True, True)
    small = served(llama_70b, Machine(GIB, 1, int(44.3 * GIB), gpus=4), **engine)
    assert number(r"4 x L40S .*: ([\d,]+) of the", output) == small.max_model_len < 131072
    assert "4 x a GPU (80.0 GiB): 131,072 of" in output
    assert output.count("shortens the context") == 1

    needed = number(r"4 x ([\d.]+) GiB of GPU for 131,072", output)
    enough, short = (served(llama_70b, Machine(GIB, 1, int(s * GIB), gpus=4), **engine) for s in (needed, needed - 0.1))
    assert short.max_model_len < enough.max_model_len == 131072

    asked = {"maxModelLen": 131072}
    code, output = check(llama_70b, "--gpu", "L40S", model=asked, engine=engine, resources=gpus(4))
    assert (code, number(r"A maxModelLen of ([\d,]+) fits", output)) == (1, small.max_model_len)


def test_a_model_that_fits_no_gpu_or_cannot_be_cut(check, llama_70b):
    code, output = check(llama_70b, resources=gpus(1))
    assert (code, "No known GPU holds all of it" in output) == (3, True)
    code, output = check(llama_70b, "--gpu", "H100", resources=gpus(1))
    assert (code, "Give it a GPU of" in output, "maxModelLen of" in output) == (1, True, False)
    code, output = check(llama_70b, engine={"tensorParallelSize": 3}, resources=gpus(3))
    assert (code, "does not divide" in output) == (1, True)


def test_the_memory_that_is_named_for_a_cpu_is_just_enough(check, tiny):
    asked = {"maxModelLen": 256}
    needed = int(number(r"(\d+) MiB for 256 tokens", check(tiny, model=asked)[1]))
    assert served(tiny, Machine(needed << 20, 1), asked).max_model_len == 256
    with pytest.raises(ModelError, match=f"Give it a total of {needed} MiB"):
        served(tiny, Machine(needed - 1 << 20, 1), asked)
    assert check(tiny, "--memory-limit", f"{needed - 1}Mi", model=asked)[0] == 1
    # The manifest's own limit goes first, and --gpu does not apply to a pod that asks for none.
    limit = {"limits": {"memory": f"{needed}Mi"}}
    code, output = check(tiny, "--memory-limit", "1Mi", "--gpu", "1Mi", model=asked, resources=limit)
    assert (code, "--gpu does not apply" in output) == (0, True)


def test_what_the_server_would_refuse_fails(check, tiny):
    for fields, words in (
        ({"model": {"maxModelLen": 257}}, "the model's limit is 256"),
        ({"model": {"chatTemplate": "{% for %}"}}, "The chat template is not valid"),
        ({"rollout": {"checks": [{"prompt": "a", "near": "b", "far": "c"}]}}, "so it needs expect"),
        ({"model": {"chatTemplate": "{{ messages[0].contnet.strip() }}"}}, "has no attribute 'contnet'"),
        ({"model": {"chatTemplate": "{{ messages[0].contnet }}"}}, "leaves the user's words out"),
        ({"model": {"maxModelLen": 8}}, f"The chat template from {tiny} makes no prompt that the model can run"),
        ({"model": {"chatTemplate": "none"}, "rollout": {"checks": [CHAT]}}, "this model has no chat"),
        ({"model": {"chatTemplate": REFUSES_HI}, "rollout": {"checks": [CHAT]}}, "refused the messages: Not that"),
        ({"rollout": {"checks": [CHAT | {"maxTokens": 250}]}}, "context length is 256 tokens"),
        ({"rollout": {"checks": [{"prompt": "a" * 250, "expect": "."}]}}, "context length is 256 tokens"),
    ):
        code, output = check(tiny, **fields)
        assert (code, words in output) == (1, True), output


def test_the_parser_is_named_and_calls_that_none_reads_get_a_warning(check, tiny):
    code, output = check(tiny)
    assert (code, "Calls are read as hermes" in output, "no parser" in output) == (0, True, False)
    code, output = check(tiny, model={"chatTemplate": UNREAD_CALLS})
    assert (code, "in a form that no parser reads" in output) == (0, True)


def test_checks_that_can_be_run_pass_whatever_they_expect(check, tiny, tmp_path):
    adapters = [{"name": "sql", "source": str(write_lora(tmp_path / "sql", tiny))}]
    checks = [CHAT, CHAT | {"adapter": "sql"}, {"prompt": "a", "expect": "b", "adapter": "sql"}]
    assert check(tiny, adapters=adapters, rollout={"checks": checks})[0] == 0
    assert check(tiny, model={"chatTemplate": "none", "maxModelLen": 2})[0] == 0
    assert check(tiny, model={"chatTemplate": "/in/the/image/chat.jinja"}, rollout={"checks": [CHAT]})[0] == 3
    embedder, near = write_tiny_embedder(tmp_path / "embedder"), {"prompt": "a", "near": "b", "far": "c"}
    assert check(embedder, model={"chatTemplate": "{{ a.b }}"}, rollout={"checks": [near]})[0] == 0


def test_a_tokenizer_with_more_tokens_than_the_model_fails(check, tmp_path):
    code, output = check(write_tiny(tmp_path / "few", vocab_size=64, eos_token_id=0, bos_token_id=0), model=NO_CHAT)
    assert (code, "trial request to /v1/completions. Token id 72" in output) == (1, True), output


def test_a_relative_path_in_a_manifest_for_a_cluster_gets_a_warning(check, tiny, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    assert check("./tiny")[0] == 0
    code, output = check("./tiny", replicas=2)
    assert (code, "is a relative path" in output, "is supported:" in output) == (0, True, True)
    assert "is a relative" not in check("./tiny", "--local", f"./tiny={tiny}", replicas=2)[1]


def test_what_only_a_pod_can_read_is_unchecked_until_a_copy_is_given(check, tiny):
    for source, prefix in (("pvc://models/tiny", "pvc://models"), ("/in/the/image/tiny", "/in/the/image/")):
        code, output = check(source)
        assert (code, "--local" in output, "is supported:" in output) == (3, True, False)
        assert check(source, "--local", f"{prefix}={tiny.parent}")[0] == 0
    assert check("pvc://models/tinny", "--local", f"pvc://models={tiny.parent}")[0] == 1
    assert check("pvc://models2/tiny", "--local", f"pvc://models={tiny.parent}")[0] == 3
    code, output = check(tiny, model={"chatTemplate": "/in/the/image/chat.jinja"})
    assert (code, "is supported:" in output) == (3, True)


def test_a_manifest_does_not_choose_whom_the_check_asks(check, hub, monkeypatch):
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    code, output = check("org/tiny", pod={"env": [{"name": "HF_ENDPOINT", "value": hub.url}]})
    assert (code, "their own HF_ENDPOINT" in output, hub.tokens) == (3, True, set())


def test_a_manifest_alone_cannot_have_code_run(check, tiny, tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = change_config(shutil.copytree(tiny, tmp_path / "own"), model_type="own", auto_map=classes)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert [check(folder)[0], check(folder, model={"trustRemoteCode": True})[0]] == [1, 3]
    assert not (tmp_path / "ran").exists()


def test_the_hub_is_not_waited_on_for_weights(check, hub):
    hub.flowing.clear()
    code, output = check("org/tiny")
    assert (code, "org/tiny at c0ffee000000 is supported" in output) == (0, True)


def test_bad_files_on_the_hub_are_named_by_their_source(check, hub):
    hub.files[WEIGHTS] = hub.files[WEIGHTS][:-1]
    code, output = check("org/tiny")
    assert (code, f"file org/tiny/{WEIGHTS} is truncated" in output) == (1, True)
    hub.files[WEIGHTS] = b"version https://git-lfs.github.com/spec/v1\n"
    assert "Git LFS pointer" in check("org/tiny")[1]


def test_pickles_on_the_hub_are_sized_by_their_config(check, hub):
    hub.files["pytorch_model.bin"] = hub.files.pop(WEIGHTS)
    assert check("org/tiny")[0] == 1
    code, output = check("org/tiny", model={"allowPickle": True})
    assert (code, "in float32" in output, "pytorch_model.bin" in hub.downloaded) == (3, True, False)


@pytest.mark.parametrize(("refusal", "code"), [((404, "RepoNotFound"), 1), ((403, "GatedRepo"), 4), ((500, "Down"), 4)])
def test_a_wrong_name_fails_and_a_hub_that_will_not_say_does_not(check, hub, tiny, refusal, code):
    hub.refusal = refusal
    assert check("org/tiny")[0] == code
    got, output = check(tiny, adapters=[{"name": "sql", "source": "org/tiny"}])
    assert (got, "The model org/tiny" in output, "private model" in output) == (code, False, False)


def test_a_mistyped_relative_folder_is_not_blamed_on_the_hub(check, hub, tiny, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    assert "Did you mean the folder tiny?" in check("tinny")[1]
    assert "cannot be a folder" in check("a" * 300)[1]


def test_a_model_and_an_adapter_that_are_mixed_up(check, hub, tiny, tmp_path):
    assert "so it holds no adapter" in check(tiny, adapters=[{"name": "sql", "source": "org/tiny"}])[1]
    lora = write_lora(tmp_path / "lora", tiny)
    hub.files = {path.name: path.read_bytes() for path in lora.iterdir()}
    assert all("It is an adapter" in check(source)[1] for source in ("org/tiny", lora))


def test_adapters_are_held_against_the_model(check, bucket, tiny, tmp_path):
    sources = {
        "sql": bucket.upload(write_lora(tmp_path / "sql", tiny), "check/sql"),
        "wrong": bucket.upload(write_lora(tmp_path / "wrong", tiny, r=8), "check/wrong"),
        "poet": str(write_soft_prompt(tmp_path / "poet")),
    }
    code, output = check(tiny, adapters=[{"name": name, "source": source} for name, source in sources.items()])
    assert (code, re.findall(r"(\w+) fits the model", output)) == (1, ["sql", "poet"])
    assert re.search("The adapter wrong cannot be used.* says that the rank is 8", output)


def test_adapters_count_in_the_memory_that_is_needed(check, tmp_path):
    model = write_tiny(tmp_path / "model", intermediate_size=8192)
    adapters = [{"name": "sql", "source": str(write_lora(tmp_path / "sql", model, rank=64))}]
    outputs = [check(model, **spec)[1] for spec in ({}, {"adapters": adapters})]
    without, with_it = (int(re.search(r"memory +(\d+) MiB", output)[1]) for output in outputs)
    assert "sql fits the model, and takes 12 MiB" in outputs[1]
    assert with_it - without in (12, 13)


def test_an_outline_of_shards_has_no_weights_and_gives_the_plan_of_the_whole(bucket, tmp_path):
    folder = write_tiny(tmp_path / "model", "mixtral", shard_size="100KB", dtype=torch.bfloat16)
    model, machine = ModelSettings(source=bucket.upload(folder, "check/sharded")), Machine(GIB, 1)
    preview = Outlines(tmp_path / "scratch").preview(model, EngineSettings(), on_gpu=False)
    assert preview.plan(machine) == served(folder, machine)
    weights = [each for file in (tmp_path / "scratch").rglob("*.safetensors") for each in load_file(file).values()]
    assert sum(math.prod(each.shape) for each in weights) == preview.config.num_parameters()
    assert not any(each.any() for each in weights)


def test_reordered_gptq_is_noticed_though_its_config_does_not_say(check, bucket, tmp_path):
    folder, _ = write_quantized(write_tiny(tmp_path / "model", **SHAPE), tmp_path, "gptq")
    change_config(folder, quantization_config=FORMATS["gptq"] | {"desc_act": False})
    source, machine = bucket.upload(folder, "check/gptq"), Machine(GIB, 1)
    preview = Outlines(tmp_path / "scratch").preview(ModelSettings(source=source), EngineSettings(), on_gpu=False)
    assert preview.plan(machine) == served(folder, machine)
    code, output = check(source, engine={"tensorParallelSize": 2})
    assert (code, "desc_act" in output) == (1, True)


def test_a_reranker_takes_its_trials_and_checks(check, tmp_path):
    rollout = {"checks": [{"prompt": "a", "near": "b", "far": "c"}]}
    code, output = check(write_tiny_reranker(tmp_path / "model"), rollout=rollout)
    assert (code, "is supported: reranker, bert" in output) == (0, True), output
