"""Text and chat messages to tokens, with no torch.

A checkpoint's tokenizer is read once, while the model is prepared. That may take `transformers`, which is slow to
import and brings torch with it, so every other process gets the result as a TokenizerData.
"""

import bisect
import contextlib
import functools
import itertools
import re
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2
import tokenizers
from msgspec import Struct

from hotseat_engine.api.errors import ChatTemplateError, RequestError, one_line
from hotseat_engine.api.request import prompt_too_long
from hotseat_engine.tokenization.control_tokens import ESCAPE, ControlTokens, unescape
from hotseat_engine.tokenization.pair_template import PairTemplate
from hotseat_engine.tokenization.traits import TemplateTraits, probe_template

VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt"),
    *("tekken.json", "tiktoken.model"),
)
"""The first that a checkpoint has is its tokenizer."""


class TokenizerData(Struct, frozen=True):
    definition: str
    """In the format of tokenizer.json."""
    chat_template: str | None
    special_tokens: dict[str, str]
    """What a template calls bos_token, eos_token and so on."""
    tool_template: str | None = None
    """Some models have another template for chats with tools."""
    template_fault: str | None = None
    """Why the chat template makes no usable prompt of any sample conversation. Only a server tries it."""
    pair_template: PairTemplate | None = None
    """Set for a decoder that reranks."""
    traits: dict[str, TemplateTraits] = {}
    """By the template's source, once a server has tried the templates."""

    def traits_of(self, template: str) -> TemplateTraits:
        """Any template but the model's own is probed on its first use, which may take as long as the template likes."""
        return self.traits.get(template) or _probe(template, tuple(self.special_tokens.items()))

    def template_for(self, has_tools: bool) -> str | None:
        return (self.tool_template if has_tools else None) or self.chat_template


class Tokenizer:
    """Its methods may be slow, and may be called from several threads."""

    def __init__(self, data: TokenizerData, context: int) -> None:
        """`context` is the model's context length, in tokens."""
        self.data = data
        self.backend = tokenizers.Tokenizer.from_str(data.definition)
        if isinstance(self.backend.model, tokenizers.models.BPE):
            # Each thread has its own cache of a tokenizer's words, of some megabytes, and keeps it after the tokenizer
            # is gone. A server would grow by that with every switch.
            self.backend.model._resize_cache(0)
        # A document must not be able to end the turn and give the verdict on itself.
        self.backend.encode_special_tokens = data.pair_template is not None
        self.vocab_size: int = self.backend.get_vocab_size()
        self.special_ids = frozenset(
            at for at, token in self.backend.get_added_tokens_decoder().items() if token.special
        )
        self._context = context
        self._bytes: dict[int, bytes] = {}

    @functools.cached_property
    def start_tokens(self) -> list[int]:
        """What the tokenizer puts before a text: BOS, or nothing."""
        encoding = self.backend.encode("a")
        return list(encoding.ids[: (*encoding.special_tokens_mask, 0).index(0)])

    @functools.cached_property
    def control_tokens(self) -> ControlTokens:
        """Escapes untrusted text. The methods that encode then keep that text from becoming a control token."""
        return ControlTokens(self.backend, f"{self.data.chat_template or ''}{self.data.tool_template or ''}")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Raises RequestError for a text that is far too long for the model."""
        size = 8 * self._context
        while size < len(text):
            # Tokenizing takes hundreds of bytes for each character, so a huge text's prefix is tried first.
            if (count := len(self.encode_all(text[:size], False))) > 2 * self._context:
                raise prompt_too_long(f"over {count}", self._context)
            size *= 2
        return self.encode_all(text, add_special_tokens)

    def encode_end(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Like `encode`, but a text that is far too long gives the start tokens and over a context of its end."""
        size = 8 * self._context
        while size < len(text):
            if len(tokens := self.encode_all(text[-size:], False)) > 2 * self._context:
                has_start = add_special_tokens or self._starts_with_bos(text)
                return (self.start_tokens if has_start else []) + tokens
            size *= 2
        return self.encode_all(text, add_special_tokens)

    def encode_all(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # A text that spells out its BOS must not get a second one.
        add_special_tokens = add_special_tokens and not self._starts_with_bos(text)
        if ESCAPE in text:
            return (self.start_tokens if add_special_tokens else []) + self.control_tokens.encode(text)
        # Only the batch call releases the GIL.
        return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode_batch([list(tokens)], skip_special_tokens=skip_special_tokens)[0])

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], *, allow_special_tokens: bool = False, **options: Any
    ) -> list[int]:
        """The conversation, up to where the assistant's answer starts. The options are those of `render_chat`."""
        if not allow_special_tokens:
            messages = [self.control_tokens.escape_message(message) for message in messages]
        return self.encode(self.render(messages, **options), add_special_tokens=False)

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        if self.data.chat_template is None and not options.get("template"):
            if self.data.template_fault:
                raise ChatTemplateError(self.data.template_fault, "messages")
            raise RequestError(
                "This model has no chat template. Use plain completions, or give it one with model.chatTemplate "
                "or --chat-template.",
                "messages",
            )
        try:
            text = render_chat(self.data, messages, **options)
            text.encode()
        except Exception as error:  # A template is a program, and can raise anything.
            # `raise_exception` raises Jinja's base class, and Jinja itself only subclasses. A lone surrogate, which
            # cannot be encoded, comes from the messages.
            if type(error) in (jinja2.TemplateError, UnicodeEncodeError):
                problem = f"The chat template refused the messages: {one_line(error)}."
                raise RequestError(unescape(problem), "messages") from None
            problem = f"The chat template failed: {explain_template_error(error)}."
            raise ChatTemplateError(unescape(problem), "messages") from None
        return text

    def warm_up(self) -> None:
        """Imports what templates need and compiles the chat template, which would cost the first chat a second."""
        with contextlib.suppress(RequestError):
            self.encode_chat([{"role": "user", "content": "Hello"}])

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def tokens_containing(self, texts: Iterable[str]) -> set[int]:
        """The ordinary tokens that contain one of the texts, ignoring case."""
        vocabulary, starts = self._vocabulary
        needles = {text.casefold() for text in texts if text and "\0" not in text}
        found = (match.start() for needle in needles for match in re.finditer(re.escape(needle), vocabulary))
        return {bisect.bisect_right(starts, place) - 1 for place in found} - self.special_ids

    @functools.cached_property
    def _vocabulary(self) -> tuple[str, list[int]]:
        """Every token's text in one string, which is quick to search, and where each starts."""
        texts = [self._find_bytes(token).decode(errors="ignore").casefold() + "\0" for token in range(self.vocab_size)]
        return "".join(texts), list(itertools.accumulate(map(len, texts), initial=0))

    def _starts_with_bos(self, text: str) -> bool:
        bos = self.data.special_tokens.get("bos_token")
        return bool(bos and text.startswith(bos))

    def _find_bytes(self, token: int) -> bytes:
        # The token is also decoded twice in a row, since a decoder may strip the space that a text starts with.
        once, twice = (self.backend.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        if "\ufffd" not in once:
            return str(twice[len(once) :]).encode()
        piece = self.backend.id_to_token(token) or ""
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        if all(character in BYTE_OF for character in piece):
            return bytes(BYTE_OF[character] for character in piece)
        return str(once).encode()


def render_chat(
    data: TokenizerData,
    messages: Sequence[Mapping[str, Any]],
    template: str | None = None,
    tools: list[Any] | None = None,
    documents: list[Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    variables: Mapping[str, Any] | None = None,
) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    # Every parameter is given here, so that a template variable of the same name cannot set one.
    texts = render_jinja_template(
        conversations=[[dict(message) for message in messages]],
        tools=tools,
        documents=documents,
        chat_template=template or data.template_for(bool(tools)),
        return_assistant_tokens_mask=False,
        continue_final_message=continue_final_message,
        add_generation_prompt=add_generation_prompt,
        **{**data.special_tokens, **(variables or {})},
    )[0]
    return str(texts[0])


@functools.lru_cache(maxsize=32)
def _probe(template: str, special_tokens: tuple[tuple[str, str], ...]) -> TemplateTraits:
    return probe_template(functools.partial(render_chat, TokenizerData("", template, dict(special_tokens))))


def explain_template_error(error: Exception) -> str:
    """The cause, after the template's line if Jinja has put that in the traceback."""
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == "<template>"]
    return f"line {lines[-1]}: {one_line(error)}" if lines else one_line(error)


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others as the characters from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(others)}


BYTE_OF: Mapping[str, int] = _byte_level_alphabet()
