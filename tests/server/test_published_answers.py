"""A call that a published chat template has written is read back. This is skipped where the templates are absent."""

import json
import os
from pathlib import Path

import pytest

from hotseat_engine.tokenization.tokenizer import Tokenizer, TokenizerData
from hotseat_server.chat.answers import formats
from hotseat_server.chat.messages import ChatMessage, Conversation, PastToolCall
from hotseat_server.chat.template import TemplatedChat
from hotseat_server.generation.grammars.__main__ import compile_guide
from hotseat_spec.settings import ServerSettings
from tests.server.test_rerun import CHAT, A
from tests.support.answers import HARD, TOOLS, read_every_way
from tests.support.models import byte_tokenizer

TEMPLATES = Path(os.environ.get("HOTSEAT_TEST_TEMPLATES") or Path(__file__).parents[3] / "shared/models/templates")
CALLS = {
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
    # These write no calls, so the server writes them as the model would.
    "gemma-3": formats.HERMES,
    "google-gemma-2-2b-it": formats.HERMES,
    "ibm-granite-granite-3.3-2B-Instruct": formats.GRANITE,
    "microsoft-Phi-4-mini-instruct": formats.PHI4_MINI,
}
THOUGHTS = {
    "google-gemma-4-31B-it": formats.GEMMA4_THOUGHT,
    "mistralai-Ministral-3-14B-Reasoning-2512": formats.MISTRAL_THINK,
    "openai-gpt-oss-120b": formats.HARMONY_ANALYSIS,
}
END_TOKENS = (
    *("<|im_end|>", "<|eot_id|>", "</s>", "<|call|>", "<|tool_response>", "<|observation|>", "<end_of_turn>"),
    *("<|end_of_text|>", "<|end|>", "<\uff5cend▁of▁sentence\uff5c>"),
)


pytestmark = pytest.mark.skipif(not TEMPLATES.is_dir(), reason="The published templates are absent.")


@pytest.mark.parametrize(("name", "row"), CALLS.items(), ids=CALLS)
def test_a_templates_own_calls_are_read_back(name, row):
    template, tokens = (TEMPLATES / f"{name}.jinja").read_text(), {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = Tokenizer(TokenizerData(byte_tokenizer().to_str(), template, tokens), 100_000)
    calls = [("a", HARD), ("b", {})][: 1 if row.one_call_per_message else 2]
    past = [PastToolCall(id=tool, name=tool, arguments=arguments) for tool, arguments in calls]
    messages = [
        ChatMessage(role="user", content="QUESTION"),
        ChatMessage(role="assistant", tool_calls=past),
        *(ChatMessage(role="tool", content="Done.", tool_call_id=call.id) for call in past),
    ]
    chat = TemplatedChat(Conversation(messages=messages, tools=TOOLS), tokenizer, ServerSettings())
    assert (chat.call_format, chat.reasoning_format) == (row, THOUGHTS.get(name, formats.THINK))

    text = chat.render().split("QUESTION")[1]
    starts = ('{"name"', " to=") if row in (formats.LLAMA3_JSON, formats.HARMONY) else row.openers
    text = text[min(text.index(start) for start in starts if start in text) :]
    text = text[: min(text.index(end) for end in END_TOKENS if end in text)]
    assert read_every_way(text, row, thought=chat.reasoning_format) == ("", "", calls)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "row"), CALLS.items(), ids=CALLS)
def test_the_route_reads_a_thought_and_calls_and_shows_them_in_the_next_turn(sayer, monkeypatch, name, row):
    async def compile_here(guide, client):
        return compile_guide(guide.kind, guide.text)

    # The simulated clock would not wait for the compiler's process.
    monkeypatch.setattr(sayer.pipeline._grammars, "compile", compile_here)
    sayer.serve(A, server={"trustRequestChatTemplate": True})
    thought, template = THOUGHTS.get(name, formats.THINK), (TEMPLATES / f"{name}.jinja").read_text()
    function = {"name": "a", "strict": True, "parameters": {"properties": {"x": {"type": "string"}, "y": {}}}}
    messages = [{"role": role, "content": role.upper()} for role in ("system", "developer", "user")]

    def ask(*more):
        fields = {"chat_template": template, "tools": [{"function": function}], "reasoning_effort": "high"}
        response = sayer.post(CHAT, messages=[*messages, *more], chat_template_kwargs={"bos_token": ""}, **fields)
        assert response.is_success, response.text
        return response.json()["choices"][0]["message"]

    ask()
    opener = "" if thought.state_after(sayer.prompt) == "open" else thought.opener
    arguments = [{"x": "12.5"}, {"x": "<parameter=y>QUOTED<arg_key>y<"}]
    sayer.pieces = list(f"{opener}Hm.{thought.closer}{row.write(('a', each) for each in arguments)}")
    answer = ask()
    assert [json.loads(call["function"]["arguments"]) for call in answer["tool_calls"]] == arguments
    assert (answer["reasoning"], answer["content"]) == ("Hm.", None)
    ask(answer, *({"role": "tool", "tool_call_id": call["id"], "content": "DONE"} for call in answer["tool_calls"]))
    assert [sayer.prompt.count(word) for word in ("DEVELOPER", "12.5", "QUOTED", "DONE")] == [1, 1, 1, 2]
