"""Text and chat messages to tokens, with no torch.

`transformers` decides what a checkpoint's tokenizer is, once, while the model is prepared. It is slow to import and
brings torch with it, so every other process gets the outcome as data.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from msgspec import Struct

from hotseat_engine.errors import RequestError, one_line


class TokenizerData(Struct, frozen=True):
    definition: str
    """In the format of tokenizer.json."""
    chat_template: str | None
    special_tokens: dict[str, str]
    """What a template calls bos_token, eos_token and so on."""


class Tokenizer:
    def __init__(self, data: TokenizerData, context: int) -> None:
        """`context` is the most tokens that the model takes."""
        self._data = data
        self._context = context
        self._tokenizer = tokenizers.Tokenizer.from_str(data.definition)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Lets other threads run meanwhile. Raises RequestError for a text that is far too long."""
        # A text that spells out its BOS must not get a second one.
        bos = self._data.special_tokens.get("bos_token")
        if add_special_tokens and bos and text.startswith(bos):
            return self.encode(text, add_special_tokens=False)
        # Tokenizing takes hundreds of bytes for each character, so a huge text is first tried by its start.
        size = 8 * self._context
        while True:
            (encoding,) = self._tokenizer.encode_batch_fast([text[:size]], add_special_tokens=add_special_tokens)
            if size >= len(text):
                return list(encoding.ids)
            if len(encoding) > 2 * self._context:
                problem = f"This model's context holds {self._context} tokens, but the prompt has over {len(encoding)}."
                raise RequestError(problem, "prompt", "context_length_exceeded")
            size *= 2

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The conversation, up to where the assistant's answer starts."""
        if self._data.chat_template is None:
            raise RequestError(
                "This model has no chat template. Use plain completions, or give it one with model.chatTemplate "
                "or --chat-template.",
                "messages",
            )
        try:
            text = render_chat(self._data, messages)
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"The chat template refused the messages: {one_line(error)}.", "messages") from None
        return self.encode(text, add_special_tokens=False)

    def warm_up(self) -> None:
        """Imports what templates need and compiles this one, which would cost the first chat a second."""
        with contextlib.suppress(RequestError):
            self.encode_chat([{"role": "user", "content": "Hello"}])

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        # Twice, since a decoder may strip the space that a text starts with.
        once, twice = (self._tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        if "\ufffd" not in once:
            return str(twice[len(once) :]).encode()
        piece = self._tokenizer.id_to_token(token) or ""
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        if all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        return str(once).encode()


def render_chat(data: TokenizerData, messages: Sequence[Mapping[str, Any]]) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    variables: dict[str, Any] = data.special_tokens
    conversation = [dict(message) for message in messages]
    texts = render_jinja_template(
        [conversation], chat_template=data.chat_template, add_generation_prompt=True, **variables
    )[0]
    return str(texts[0])


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others as the characters from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(others)}


_BYTE_OF: Mapping[str, int] = _byte_level_alphabet()
