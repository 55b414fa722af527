"""A real tiny checkpoint that says given texts, so that a test decides when a model thinks, calls a tool or answers.

Its chat template has Qwen's form, and ends the prompt with the token of the first cue that the last message holds.
Attention head d looks exactly d tokens back. If it finds a cue's token there, it writes token d of that cue's text.
Tokens are bytes and markers, so a text has only one spelling, and a grammar that allows the text leaves it as it is.
"""

import json
from pathlib import Path

import torch
import transformers

from tests.support.models import EOS, byte_tokenizer, change_weights, write_tiny

# Codex's first request takes about 40,000 tokens of one byte.
CONTEXT = 65_536
_HEAD_DIM, _ROPE_THETA, _BITS = 16, 10_000.0, 9
# The hidden state holds a constant, the token's cue or a mark for none, and the bits of the next token.
_CONSTANT, _CUES, _NO_CUE, _NEXT, _HIDDEN = 0, 1, 17, 18, 32

_TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\nCall these in <tool_call> tags:' }}
  {%- for tool in tools %}{{ '\n' }}{{ tool | tojson }}{% endfor %}{{ '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}
  {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
  {{- message.content or '' }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
  {%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
  {%- for cue in CUES if cue in (messages[-1].content or '') %}
    {%- if loop.first %}{{ '<|cue_' ~ CUES.index(cue) ~ '|>' }}{% endif %}
  {%- endfor %}
{%- endif %}"""


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


QUESTION, RESULT, ANSWER = "What is the weather in Paris?", "Sunny, 21 C", "It is sunny in Paris."
WEATHER = {
    RESULT: thought("Now I know.") + ANSWER,
    QUESTION: thought("I need a tool.") + call("get_weather", city="Paris"),
    "": "Hello.",
}
"""A tool loop. The model answers only if the last message holds the tool's result."""


def write_scripted(folder: Path, script=WEATHER, context=CONTEXT):
    """`script` gives the text for each of at most 16 cues. Every message holds the cue "". Short texts run fastest."""
    assert len(script) <= _HEAD_DIM
    cue_names = [f"<|cue_{number}|>" for number in range(len(script))]
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", *cue_names])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    texts = [tokenizer.encode(text).ids for text in script.values()]
    heads, vocab_size = max(2, *map(len, texts)), tokenizer.get_vocab_size()
    write_tiny(
        folder,
        "mistral",
        vocab_size=vocab_size,
        hidden_size=_HIDDEN,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=1,
        head_dim=_HEAD_DIM,
        rope_parameters={"rope_type": "default", "rope_theta": _ROPE_THETA},
        sliding_window=heads,
        max_position_embeddings=context,
    )
    template = _TEMPLATE.replace("CUES", json.dumps(list(script)))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=template
    ).save_pretrained(folder)
    cues = [tokenizer.token_to_id(name) for name in cue_names]
    return change_weights(folder, lambda weights: _set_weights(weights, dict(zip(cues, texts, strict=True)), heads))


def _set_weights(weights, texts, heads):
    for name, weight in weights.items():
        weight.fill_(1 if "norm" in name else 0)
    embeddings, lm_head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    query, key, value, output = (weights[f"model.layers.0.self_attn.{each}_proj.weight"] for each in "qkvo")
    bits = (torch.arange(len(lm_head))[:, None] >> torch.arange(_BITS) & 1) * 2.0 - 1

    # All keys are equal. A head's query is turned back by its distance, so the rotary embedding aligns the two there.
    half = _HEAD_DIM // 2
    angles = torch.arange(heads)[:, None] * _ROPE_THETA ** -(torch.arange(half) / half)
    query[:, _CONSTANT] = 20 * torch.cat([angles.cos(), -angles.sin()], 1).flatten()
    key[:half, _CONSTANT] = 1

    # Each embedding has two ones, which the norm makes fours.
    embeddings[:, [_CONSTANT, _NO_CUE]] = 1
    for number, (cue, text) in enumerate(texts.items()):
        embeddings[cue, _NO_CUE], embeddings[cue, _CUES + number] = 0, 1
        value[number, _CUES + number] = 1 / 4
        for distance, token in enumerate(text):
            output[_NEXT : _NEXT + _BITS, distance * _HEAD_DIM + number] = bits[token]
    lm_head[:, _NEXT : _NEXT + _BITS] = 20 * bits
    # Where no head writes a token, the answer ends.
    lm_head[EOS, _CONSTANT] = 20
