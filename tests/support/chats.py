"""Short ways to write conversations, and random ones."""

import itertools

from hotseat_engine.tokenization.tokenizer import Tokenizer, TokenizerData
from hotseat_server.chat.messages import ChatMessage, Conversation, PastToolCall, ToolDefinition
from hotseat_server.chat.template import TemplatedChat
from hotseat_spec.settings import ServerSettings
from tests.support.models import byte_tokenizer

SCHEMA = {"type": "object", "properties": {"spot": {"type": "string"}}}
TOOL = ToolDefinition(name="survey", description="Looks around.", parameters=SCHEMA)
UNREAD_CALLS = (
    "{{ tools }}{% for m in messages %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments.values() | join }}{% endfor %}{% endfor %}"
)
"""A template that writes calls in a form that no parser reads."""
_DEFINITION = byte_tokenizer().to_str()


def tokenizer_for(template):
    return Tokenizer(TokenizerData(_DEFINITION, template, {"bos_token": "<bos>", "eos_token": "<eos>"}), 100_000)


def chat_of(tokenizer, *messages, settings=None, **fields):
    return TemplatedChat(Conversation(messages=messages, **fields), tokenizer, settings or ServerSettings())


def says(role, content="", **fields):
    return ChatMessage(role=role, content=content, **fields)


def calls(*arguments, content="", **fields):
    """The calls' ids are call_0, call_1 and so on."""
    made = [PastToolCall(id=f"call_{at}", name=TOOL.name, arguments=each) for at, each in enumerate(arguments)]
    return says("assistant", content, tool_calls=made, **fields)


def result(content, index=0):
    return says("tool", content, tool_call_id=f"call_{index}")


def random_conversation(rng, length=5):
    """Any order of roles that OpenAI takes. Each text is a word of the form w12w."""
    words = (f"w{number}w" for number in itertools.count())
    messages = []
    for role in rng.choices(["system", "user", "user", "assistant", "calls"], k=rng.randint(1, length)):
        text = next(words) if rng.random() < 0.8 else ""
        if role != "calls":
            messages.append(says(role, text))
            continue
        count = rng.randint(1, 2)

        arguments = [rng.choice(_shapes(next(words))) for _ in range(count)]
        messages += [calls(*arguments, content=text), *(result(next(words), at) for at in range(count))]
    return messages


def _shapes(word):
    """Good arguments, and three kinds of broken ones."""
    return {"spot": word}, f'{{"spot": "{word}', word, [word]
