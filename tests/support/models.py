"""Checkpoints for tests: real ones from the hub, and small random ones that `transformers` writes."""

import functools
import os
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from hotseat_engine import ModelError
from hotseat_engine.prepared import no_progress
from hotseat_engine.sources import hub
from hotseat_engine.sources.cache import WeightCache

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BIGGER_SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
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


@functools.cache
def real(repo):
    """The model's folder. Away from CI, a machine with no network skips the tests that need it."""
    try:
        return hub.fetch(repo, None, WeightCache(), lambda folder: None, no_progress)[0]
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


def write_tiny(folder: Path, family="llama", seed=0, shard_size="1GB", dtype=torch.float32, **options):
    shape = LLAMA if family == "llama" else {"n_embd": 40, "n_layer": 2, "n_head": 2, "n_positions": 256}
    fields = {"vocab_size": 259, "eos_token_id": EOS, "bos_token_id": EOS} | shape | options
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **fields))
    # Far larger than a fresh model's, and with biases and norms too, so that a wrong detail shows in the logits.
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        is_norm = weight.ndim == 1 and name.endswith("weight")
        weight.data = torch.randn(weight.shape, generator=generator) * 0.25 + is_norm
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), eos_token="<eos>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


class Oracle:
    """What `transformers` makes of a checkpoint, in float32."""

    def __init__(self, folder):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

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
