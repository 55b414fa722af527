"""Checkpoints for tests: real ones from the hub, and small random ones that `transformers` writes."""

import functools
import json
import os
import random
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from hotseat_engine import LLM, ModelError, SamplingParams
from hotseat_engine.loading.machine import find_machine
from hotseat_engine.loading.prepare import prepare
from hotseat_engine.loading.sources import hub
from hotseat_engine.loading.sources.download import FetchJob
from hotseat_spec.settings import EngineSettings, ModelSettings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"


TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
EOS = 256
LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
}
ENCODERS = ("bert", "roberta", "xlm-roberta", "mpnet", "modernbert", "nomic_bert")
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}
SHAPES = {
    "gpt2": {"n_embd": 40, "n_layer": 2, "n_head": 2, "n_positions": 256},
    "phi3": LLAMA | {"hidden_size": 96},
    "mixtral": LLAMA | EXPERTS,
    "qwen3_moe": LLAMA | EXPERTS | {"moe_intermediate_size": 40},
    **dict.fromkeys(ENCODERS, LLAMA | {"num_attention_heads": 3, "pad_token_id": 1}),
}


@functools.cache
def real(repo):
    """The model's folder. Away from CI, a machine with no network skips the tests that need it."""
    try:
        return hub.fetch(repo, None, FetchJob())[0]
    except ModelError as error:
        if os.environ.get("CI") or not error.transient:
            raise
        pytest.skip(str(error))


def byte_tokenizer():
    """Token n is the byte n, so that a test can spell any text and any broken character."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: byte for byte, c in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    return tokenizer


def write_tokenizer(folder, vocab_size=259):
    """It has a token for each of a tiny model's rows, since a row with no token is never sampled."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([f"<{token}>" for token in range(EOS + 1, min(vocab_size, 300))])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def write_tiny(
    folder: Path, family="llama", seed=0, shard_size="1GB", dtype=torch.float32, fused=False, maker=None, **options
):
    fields = {"vocab_size": 259, "eos_token_id": EOS, "bos_token_id": EOS, "pad_token_id": None}
    fields |= SHAPES.get(family, LLAMA) | options
    vocab_size = fields["vocab_size"]
    if family == "gemma3":
        fields = {"text_config": fields, "vision_config": VISION, "mm_tokens_per_image": 1}
    maker = maker or (transformers.AutoModel if family in ENCODERS else transformers.AutoModelForCausalLM)
    model = maker.from_config(transformers.AutoConfig.for_model(family, **fields))
    # Far larger than a fresh model's, and with biases and norms too, so that a wrong detail shows in the logits.
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        is_norm = weight.ndim == 1 and name.endswith("weight")
        weight.data = torch.randn(weight.shape, generator=generator) * 0.25 + is_norm
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    write_tokenizer(folder, vocab_size)
    return folder


def change_config(folder, *removed, **fields):
    path = folder / "config.json"
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in removed}
    path.write_text(json.dumps(kept | fields))
    return folder


def change_weights(folder, change):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file({name: w.contiguous() for name, w in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_pooling(folder, fields, *later_modules):
    """Makes it an embedding model."""
    modules = [
        {"name": str(index), "path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(("Transformer", "Pooling", *later_modules))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(fields))
    return folder


def prepared(source, cache=None, **settings):
    model = {name: settings.pop(name) for name in list(settings) if name in ModelSettings.model_fields}
    model = ModelSettings(source=str(source), **model)
    return prepare(model, EngineSettings(**settings), find_machine("cpu"), cache=cache)


def refusal(source, **settings):
    with pytest.raises(ModelError) as raised:
        prepared(source, **settings)
    return f"{raised.value.reason}: {raised.value}"


def greedy(count):
    return SamplingParams(temperature=0, max_tokens=count, logprobs=5, ignore_eos=True)


def check_tiny(folder, backends=("cpu",), count=6, lengths=(1, 19, 50), oracle=None, **settings):
    """Prompts that share steps and are cut into chunks give what `transformers` does, for `oracle` if it is set."""
    rng = random.Random(0)
    prompts = [[rng.randrange(256) for _ in range(length)] for length in lengths]
    oracle = Oracle(oracle or folder)
    for backend in backends:
        device = "auto" if backend == "triton" else "cpu"
        llm = LLM(folder, dtype="float32", backend=backend, device=device, max_num_batched_tokens=40, **settings)
        assert llm.backend == backend
        for completion in llm.generate(prompts, greedy(count)):
            oracle.check_greedy(completion, 1e-3)


class Oracle:
    """What `transformers` makes of a checkpoint, in float32."""

    def __init__(self, folder):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        ).eval()

    @torch.inference_mode()
    def check_greedy(self, completion, tolerance):
        """Each token is the oracle's best, unless its top two are within the tolerance; logprobs agree within it."""
        tokens = torch.tensor([completion.prompt_tokens + completion.tokens[:-1]])
        rows = self._model(tokens, logits_to_keep=len(completion.tokens)).logits[0].log_softmax(-1)
        worst = 0.0
        for row, sample in zip(rows, completion.samples, strict=True):
            assert row.max() - row[sample.token] <= tolerance, f"{sample.token} is not the greedy token"
            for token, logprob in [(sample.token, sample.logprob), *sample.top_logprobs]:
                worst = max(worst, abs(logprob - float(row[token])))
        assert worst <= tolerance
        return worst


def saying(text):
    """Sampling fields that make a small model say just this, and end. They ban every other token in turn."""
    wanted = enumerate([*text.encode(), EOS])
    return {"token_ban_ranges": [([other for other in range(259) if other != token], at, 1) for at, token in wanted]}


def write_sayer(folder: Path, pieces):
    """A one-layer Llama that answers anything with these pieces of text. Each is a token that leads to the next."""
    chain = [*range(EOS + 1, EOS + 1 + len(pieces)), EOS]
    write_tiny(folder, vocab_size=chain[-2] + 1, num_hidden_layers=1, max_position_embeddings=1024)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(pieces))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=TEMPLATE
    ).save_pretrained(folder)

    def change(weights):
        for name, weight in weights.items():
            weight.fill_(1 if "norm" in name else 0)
        # A token's embedding says only how far along the chain it is, and the head picks the next token from that.
        weights["model.embed_tokens.weight"][: EOS + 1, 0] = 1
        for place, token in enumerate(chain):
            weights["lm_head.weight"][token, place] = 10
            if token != EOS:
                weights["model.embed_tokens.weight"][token, place + 1] = 1

    return change_weights(folder, change)
