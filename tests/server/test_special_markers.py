"""A real server reads a format whose markers are special tokens, which the engine would otherwise leave out."""

import json

import pytest

from tests.support.models import write_sayer
from tests.support.server import Server

# A sayer can write each token only once, so the prompt opens the thought.
HARMONY = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% for call in m.tool_calls %} to=functions.{{ call.function.name }}"
    "<|channel|>commentary json<|message|>{{ call.function.arguments | tojson }}<|call|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant<|channel|>analysis<|message|>{{ '\\n' }}{% endif %}"
)
PIECES = [
    *("Hm.", "<|end|>", "<|start|>", "assistant to=functions.add", "<|channel|>", "commentary  json", "<|message|>"),
    *('{"x": [1', ", 2]}", "<|call|>", "It goes on."),
]


@pytest.mark.slow
def test_a_harmony_call_ends_at_its_own_token_streamed_or_not(tmp_path):
    write_sayer(model := tmp_path / "model", PIECES)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] |= token["content"].startswith("<|")
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    (model / "chat_template.jinja").write_text(HARMONY)
    tools = [{"type": "function", "function": {"name": "add"}}]
    asked = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "tools": tools, "temperature": 0}
    with Server(tmp_path, model, "--served-model-name", "chat") as server:
        server.settled()
        with server.openai.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
            pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
            answers = [stream.get_final_completion(), server.openai.chat.completions.create(**asked)]
    assert len(pieces) == 2
    for answer in answers:
        ((call,), message) = answer.choices[0].message.tool_calls, answer.choices[0].message
        assert (call.function.name, call.function.arguments) == ("add", '{"x": [1, 2]}')
        assert (message.reasoning, message.content or "", answer.choices[0].finish_reason) == ("Hm.", "", "tool_calls")
        assert (answer.usage.completion_tokens, answer.usage.completion_tokens_details.reasoning_tokens) == (10, 3)
