"""A call that a published chat template has written is read back. This is skipped where the templates are absent."""

import functools
import os
from pathlib import Path

import pytest

from hotseat_engine.tokenization.tokenizer import Tokenizer, TokenizerData
from hotseat_server.chat.answers import formats
from hotseat_server.chat.answers.detection import (
    SAMPLE_CALL,
    SAMPLE_TOOL,
    detect_call_format,
    detect_reasoning_format,
    hinted_call_format,
)
from tests.support.answers import HARD, TOOLS, read_every_way
from tests.support.models import byte_tokenizer

TEMPLATES = Path(os.environ.get("HOTSEAT_TEST_TEMPLATES") or Path(__file__).parents[3] / "shared/models/templates")
WRITE_CALLS = {
    "GLM-4.7-Flash": formats.GLM47,
    "Mistral-Small-3.2-24B-Instruct-2506": formats.MISTRAL_CALL_ID,
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": formats.QWEN3_CODER,
    "Qwen-Qwen2.5-7B-Instruct": formats.HERMES,
    "Qwen-Qwen3-0.6B": formats.HERMES,
    "Qwen3-Coder": formats.QWEN3_CODER,
    "Qwen3.5-4B": formats.QWEN3_CODER,
    "Qwen3.6": formats.QWEN3_CODER,
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": formats.DEEPSEEK_V3,
    "deepseek-ai-DeepSeek-V3.1": formats.DEEPSEEK_V31,
    "google-gemma-4-31B-it": formats.GEMMA4,
    "meta-llama-Llama-3.1-8B-Instruct": formats.LLAMA3_JSON,
    "mistralai-Ministral-3-14B-Reasoning-2512": formats.MISTRAL_ARGS,
    "mistralai-Mistral-Nemo-Instruct-2407": formats.MISTRAL_ARRAY,
    "moonshotai-Kimi-K2": formats.KIMI_K2,
    "openai-gpt-oss-120b": formats.HARMONY,
}
WRITE_NO_CALLS = {
    "gemma-3": None,
    "google-gemma-2-2b-it": None,
    "ibm-granite-granite-3.3-2B-Instruct": formats.GRANITE,
    "microsoft-Phi-4-mini-instruct": formats.PHI4_MINI,
}
THOUGHTS = {
    "google-gemma-4-31B-it": formats.GEMMA4_THOUGHT,
    "mistralai-Ministral-3-14B-Reasoning-2512": formats.MISTRAL_THINK,
    "openai-gpt-oss-120b": formats.HARMONY_ANALYSIS,
}
END_TOKENS = ("<|im_end|>", "<|eot_id|>", "</s>", "<|call|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>")

pytestmark = pytest.mark.skipif(not TEMPLATES.is_dir(), reason="The published templates are absent.")


@functools.cache
def source(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def render(name, tools, calls):
    """A question, and an answer with the calls if there are any."""
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = Tokenizer(TokenizerData(byte_tokenizer().to_str(), source(name), tokens), 100_000)
    messages = [{"role": "user", "content": "QUESTION"}]
    if calls:
        functions = [{"name": tool, "arguments": arguments} for tool, arguments in calls]
        written = [{"id": SAMPLE_CALL.id, "type": "function", "function": function} for function in functions]
        messages.append({"role": "assistant", "content": "", "tool_calls": written})
    functions = [{"name": tool.name, "description": "A tool.", "parameters": tool.parameters} for tool in tools]
    offered = [{"type": "function", "function": function} for function in functions]
    return tokenizer.render(messages, template=source(name), tools=offered, add_generation_prompt=not calls)


def detect(name):
    call = [(SAMPLE_CALL.name, SAMPLE_CALL.arguments)]
    return detect_call_format(render(name, [SAMPLE_TOOL], []), render(name, [SAMPLE_TOOL], call))


@pytest.mark.parametrize(("name", "row"), WRITE_CALLS.items(), ids=WRITE_CALLS)
def test_a_templates_own_calls_are_read_back(name, row):
    thought = detect_reasoning_format(source(name))
    assert (detect(name), thought) == (row, THOUGHTS.get(name, formats.THINK))
    calls = [("a", HARD), ("b", {})][: 1 if row.one_call_per_message else 2]
    text = render(name, TOOLS[:1], calls).split("QUESTION")[1]
    starts = ('{"name"', " to=") if row in (formats.LLAMA3_JSON, formats.HARMONY) else row.openers
    text = text[min(text.index(start) for start in starts if start in text) :]
    text = text[: min((text.index(end) for end in END_TOKENS if end in text), default=None)]
    assert read_every_way(text, row, thought=thought) == ("", "", calls)


@pytest.mark.parametrize(("name", "row"), WRITE_NO_CALLS.items(), ids=WRITE_NO_CALLS)
def test_a_template_that_writes_no_calls_may_name_its_format(name, row):
    assert (detect(name), hinted_call_format(source(name))) == (None, row)
