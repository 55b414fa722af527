"""Small inputs that any working model takes, by which a server finds out whether a new one works."""

import contextlib
from typing import Any

from hotseat_engine.tokenization.tokenizer import Tokenizer

_TEXT = "Hello there."
_TOKENS_FOR_TEXT = 16


def sample_text(tokenizer: Tokenizer) -> str:
    """Ordinary words, or else some of the tokenizer's own tokens if its alphabet has no room for those."""
    with contextlib.suppress(Exception):  # tokenizers raises bare exceptions
        if tokenizer.encode_all(_TEXT, add_special_tokens=False):
            return _TEXT
    return tokenizer.decode(range(min(_TOKENS_FOR_TEXT, tokenizer.vocab_size)), skip_special_tokens=True)


def sample_chats(words: str = "a") -> list[dict[str, Any]]:
    """Conversations in OpenAI's form, in which the user's last message is `words`. A template may take only some.

    They are as short as can be, so that a small context holds them if it holds any chat.
    """
    system, user = {"role": "system", "content": "a"}, {"role": "user", "content": words}
    answer = {"role": "assistant", "content": "a"}
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": "a", "description": "a", "parameters": parameters}}
    return [
        {"messages": [user]},
        {"messages": [system, user]},
        {"messages": [{"role": "user", "content": "a"}, answer, user]},
        # A model that judges conversations may take only one that has been answered.
        {"messages": [user, answer]},
        {"messages": [user], "tools": [tool]},
    ]
