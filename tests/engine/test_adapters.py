"""LoRA adapters and soft prompts in the library: against `peft`, and those that must be refused."""

import copy
import shutil

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file

from hotseat_engine import LLM, ModelError, RequestError, SamplingParams
from hotseat_engine.adapters.read import read_adapter
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_spec.settings import AdapterSettings
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.models import SMOL, prepared, real, write_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=0, prompt_logprobs=0, ignore_eos=True)
PROMPT = "The capital of France is Paris, and the capital of Italy is Rome. The longest river in the world is"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def logprobs(completion):
    return torch.tensor([sample.logprob for sample in completion.prompt_samples[1:] + completion.samples])


@torch.no_grad()
def expected(model, completion):
    """What a `transformers` or `peft` model gives the same tokens."""
    tokens = torch.tensor([completion.prompt_tokens + completion.tokens])
    rows = model(input_ids=tokens[:, :-1]).logits[0, 1 - tokens.shape[1] :].log_softmax(-1)
    return rows.gather(1, tokens[0, 1:, None])[:, 0]


def check_against_peft(base, configs, folder, size, tolerance):
    """Has `peft` write each adapter, and runs them all in one batch with the model itself."""
    import peft  # only in the process that runs these tests, since it is slow

    plain = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).eval()

    def with_adapter(config):
        # They share the weights, which saves loading them again.
        model = copy.deepcopy(plain, {id(weight): weight for weight in plain.parameters()})
        model = peft.get_peft_model(model, peft.get_peft_config({"task_type": "CAUSAL_LM"} | config)).eval()
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=size)
        return model

    torch.manual_seed(0)
    oracles = {name: with_adapter(config) for name, config in configs.items()}
    with LLM(base, max_model_len=160, cpu_threads=1, kv_cache_memory_bytes="64Mi") as llm:
        for name, oracle in oracles.items():
            oracle.save_pretrained(folder / name, save_embedding_layers="head" in name)
            llm.load_adapter(name, folder / name)
        names = [None, *configs]
        alone, *adapted = llm.generate([PROMPT] * len(names), [replace(SCORED, adapter=name) for name in names])
    assert (logprobs(alone) - expected(plain, alone)).abs().max() < tolerance
    for (name, oracle), completion in zip(oracles.items(), adapted, strict=True):
        error = (logprobs(completion) - expected(oracle, completion)).abs().max()
        moved = (logprobs(completion) - logprobs(alone))[: len(alone.prompt_tokens) - 1].abs().max()
        print(f"{name}: off by {error:.5f}, and moves logprobs by {moved:.2f}")
        assert (error < tolerance, moved > 0.5) == (True, True), name


def lora(**options):
    return {"peft_type": "LORA"} | options


def test_four_adapters_and_a_soft_prompt_match_peft_in_one_batch(tmp_path):
    patterns = {"rank_pattern": {"v_proj": 3, r"layers\.1\d\.mlp.down_proj": 24}, "alpha_pattern": {"k_proj": 40}}
    configs = {
        "everywhere": lora(r=16, lora_alpha=64, target_modules="all-linear"),
        "attention": lora(r=8, lora_alpha=64, target_modules=["q_proj", "v_proj"]),
        "patterns": lora(r=8, lora_alpha=24, target_modules=["k_proj", "v_proj", "down_proj"], **patterns),
        "stabilised": lora(r=32, lora_alpha=24, use_rslora=True, target_modules=["o_proj", "up_proj"]),
        "soft": {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 21},
    }
    check_against_peft(real(SMOL), configs, tmp_path, size=0.03, tolerance=0.05)


def test_transposed_layers_a_tied_head_and_p_tuning_match_peft(tmp_path):
    configs = {
        "transposed": lora(target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True),
        "head": lora(target_modules=["lm_head"]),
        "encoded": {"peft_type": "P_TUNING", "num_virtual_tokens": 5, "encoder_hidden_size": 8},
    }
    check_against_peft(write_tiny(tmp_path / "gpt2", "gpt2"), configs, tmp_path, size=0.5, tolerance=0.002)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_lora_on_a_mixtures_router_matches_peft(tmp_path, family):
    configs = {"router": lora(target_modules=["gate", "v_proj"])}
    check_against_peft(write_tiny(tmp_path / family, family), configs, tmp_path, size=0.5, tolerance=0.002)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny) as llm:
        yield llm


def with_tensor(name, tensor):
    return {"change": lambda tensors: tensors | {name: tensor}}


def with_pair(module, inputs=48, outputs=48):
    pair = {f"{module}.lora_A.weight": torch.ones(4, inputs), f"{module}.lora_B.weight": torch.ones(outputs, 4)}
    return {"change": lambda tensors: tensors | pair}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "use_dora (it is DoRA)"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "biases"),
        ({"from_a_later_release": 1}, "sets from_a_later_release"),
        ({"init_lora_weights": "pissa_niter_4"}, "whose weights were changed"),
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"task_type": "SEQ_CLS"}, "task_type is SEQ_CLS"),
        ({"r": "many"}, "Expected `int`, got `str` - at `$.r`"),
        ({"r": 8}, "says that the rank is 8"),
        ({"rank": 513}, "may be 512 at most"),
        ({"rank_pattern": {"(": 4}}, "not a regular expression"),
        ({"change": lambda tensors: {}}, "no LoRA weights"),
        ({"change": lambda tensors: {k: v for k, v in tensors.items() if "lora_A" in k}}, "only lora_A"),
        (with_tensor(f"{QUERY}.lora_A.weight", torch.ones(4, 50)), "is [4, 50], and this model needs [4, 48]"),
        (with_tensor(f"{QUERY}.lora_A.weight", torch.full((4, 48), torch.nan)), "not numbers"),
        (with_tensor(f"{QUERY}.lora_A.weight", torch.ones(4, 48, dtype=torch.int8)), "is I8"),
        (with_tensor(f"{QUERY}.lora_B.bias", torch.ones(96)), "its own model.layers.0.self_attn.q_proj.lora_B.bias"),
        (with_tensor("base_model.model.lm_head.base_layer.weight", torch.ones(259, 48)), "its own lm_head"),
        (with_tensor("base_model.model.model.embed_tokens.lora_embedding_A", torch.ones(4, 259)), "the embeddings"),
        (with_pair("base_model.model.model.embed_tokens"), "no linear layer of this model"),
        (with_pair("base_model.model.model.layers.0.mlp.gate"), "no linear layer of this model"),
        (with_pair("base_model.model.model.layers.2.self_attn.o_proj"), "no linear layer of this model"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_with_the_reason(llm, tiny, tmp_path, options, words):
    with pytest.raises(ModelError, match=r"^The adapter bad cannot be used\. ") as raised:
        llm.load_adapter("bad", write_lora(tmp_path, tiny, **options))
    assert (raised.value.reason, words in str(raised.value), llm.adapters) == ("BadAdapter", True, []), raised.value


def test_bad_files_and_soft_prompts_are_refused_too(llm, tiny, tmp_path):
    cut = write_lora(tmp_path / "cut", tiny)
    (cut / "adapter_model.safetensors").write_bytes(b"\x40" + bytes(30))
    for source, words in (
        (tmp_path / "nope", "does not exist"),
        ("a" * 300, "cannot be a folder"),
        (tiny, "not a folder that holds an adapter_config.json"),
        (cut, "truncated or corrupt"),
        (write_soft_prompt(tmp_path / "wide", width=50), r"this model needs \[20, 48\]"),
        (write_soft_prompt(tmp_path / "long", tokens=255), "leave no room"),
    ):
        with pytest.raises(ModelError, match=words):
            llm.load_adapter("bad", source)


@pytest.fixture
def read(llm, tmp_path):
    def read(source, allow_pickle=False, commit=None):
        adapter, cache = AdapterSettings(name="a", source=str(source)), WeightCache(tmp_path / "cache")
        return read_adapter(adapter, llm._prepared, cache, allow_pickle, commit)[0]

    return read


@pytest.mark.parametrize("module", ["block_sparse_moe.experts.0.w1", "mlp.experts.base_layer"])
def test_a_lora_on_experts_is_refused(tiny, tmp_path, module):
    model = prepared(write_tiny(tmp_path / "mixtral", "mixtral"))
    pair = with_pair(f"base_model.model.model.layers.0.{module}")["change"]({})
    adapter = AdapterSettings(name="a", source=str(write_lora(tmp_path / "lora", tiny, change=lambda _: pair)))
    with pytest.raises(ModelError, match="changes experts"):
        read_adapter(adapter, model, WeightCache(tmp_path / "cache"))


def test_the_key_is_of_the_scaled_weights_and_pickles_need_permission(read, tiny, tmp_path):
    folder = write_lora(tmp_path / "lora", tiny)
    pickled = shutil.copytree(folder, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(folder / "adapter_model.safetensors"), pickled / "adapter_model.bin")
    with pytest.raises(ModelError, match=r"only with model.allowPickle"):
        read(pickled)
    assert read(folder).key == read(pickled, True).key != read(write_lora(folder, tiny, lora_alpha=5)).key


def test_an_adapter_in_s3_can_be_pinned(read, tiny, tmp_path, monkeypatch, s3):
    folder = write_lora(tmp_path / "lora", tiny)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    stored = read(s3.upload(folder, "lora"))
    s3.upload(write_lora(tmp_path / "retrained", tiny, seed=1), "lora")
    assert read("s3://models/lora", commit=stored.commit) == stored != read("s3://models/lora")
    assert read(folder).key == stored.key


def test_names_can_be_shared_replaced_and_unloaded_under_a_stream(tiny, tmp_path):
    def params(name):
        return SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, adapter=name)

    with LLM(tiny) as llm:
        for name in ("a", "twin"):
            llm.load_adapter(name, write_lora(tmp_path, tiny))
        (first,) = llm.generate([PROMPT], params("a"))
        llm.load_adapter("a", write_lora(tmp_path, tiny, seed=1))
        replaced, twin = llm.generate([PROMPT] * 2, [params("a"), params("twin")])
        assert (replaced.cached_tokens, twin.cached_tokens > 0) == (0, True)
        assert replaced.tokens != first.tokens == twin.tokens
        stream = llm.stream(PROMPT, params("twin"))
        begun = next(stream)
        llm.unload_adapter("twin")
        assert [delta.sample.token for delta in (begun, *stream)] == first.tokens
        with pytest.raises(RequestError, match=r"'twin' is not loaded. Loaded: a"):
            llm.generate([PROMPT], params("twin"))
        with pytest.raises(RequestError, match="gives no embeddings"):
            llm.embed([PROMPT])
    with pytest.raises(RequestError, match="closed"):
        llm.generate([PROMPT])
