"""Keeps untrusted text from becoming control tokens, such as the one that ends a message.

A chat template makes one string of its own text and the messages. So before it runs, an escape is put in front of each
untrusted character that may be part of a control token. The escape travels with the text through whatever the template
does. The tokenizer removes it, and spells out any control token that covers an escaped character.
"""

import bisect
import functools
import itertools
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

import tokenizers

# Digits survive trimming, changes of case and every kind of quoting. The only 9 is first, so two cannot overlap.
ESCAPE = "9" + "".join(secrets.choice("012345678") for _ in range(19))

_BRACKETED = re.compile(r"\s*[<\[].+[>\]]\s*")
# Gemma's vocabulary has these as added tokens, and they are ordinary text.
_HTML_TAG = re.compile(
    "</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|ol|p|s|span|strong|sub|sup"
    "|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
# A longer token is recognized by its start, which bounds the work for each character of a text.
_MAX_MATCHED_LENGTH = 48


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "")


class ControlTokens:
    """A tokenizer's special tokens, and the added tokens that are markers without being flagged, such as <think>."""

    def __init__(self, backend: tokenizers.Tokenizer, template: str) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._controls = {at: token for at, token in self._added.items() if _is_control(token, template)}
        texts = {token.content.strip().lower()[:_MAX_MATCHED_LENGTH] for token in self._controls.values()} - {""}
        self._starts = re.compile(f"(?={_any_start(texts)})" if texts else "(?!)", re.IGNORECASE)
        self._endings = {text[start:] for text in texts for start in range(1, len(text))}
        self._sorted_endings = sorted(self._endings)
        self._normalizer = backend.normalizer if any(token.normalized for token in self._controls.values()) else None

    def escape(self, text: str) -> str:
        """Also covers a token that the text only begins or ends, since a template may put the rest beside it."""
        escaped, words = self._escape_starts(text), text.lstrip()
        if words and self._may_continue_token(words[: 2 * _MAX_MATCHED_LENGTH].rstrip().lower()):
            start = len(text) - len(words)
            return f"{escaped[:start]}{ESCAPE}{escaped[start:]}"
        return escaped

    def escape_data(self, value: Any) -> Any:
        """For JSON, whose keys and keywords a template must still recognize although "object" is part of a token."""
        if isinstance(value, str):
            return self._escape_starts(value)
        if isinstance(value, Mapping):
            return {self.escape_data(key): self.escape_data(item) for key, item in value.items()}
        return [self.escape_data(item) for item in value] if isinstance(value, list | tuple) else value

    def escape_message(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """For a message in OpenAI's form. What the system and the assistant say is the application's own text."""
        if message.get("role") in ("system", "developer", "assistant"):
            return {**message, **self.escape_data({key: message[key] for key in message.keys() & {"tool_calls"}})}
        texts = {key: self.escape(text) for key in ("content", "name") if isinstance(text := message.get(key), str)}
        return {key: texts.get(key) or self.escape_data(value) for key, value in message.items()}

    def encode(self, escaped: str) -> list[int]:
        """Only a stretch between two real control tokens that has a forged one is tokenized in another way."""
        pieces = escaped.split(ESCAPE)
        text, untrusted = "".join(pieces), list(itertools.accumulate(map(len, pieces[:-1])))
        encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
        tokens: list[int] = []
        stretch: list[int] = []
        stretch_start, is_forged = 0, False
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            is_control = token in self._controls
            if is_control and bisect.bisect_left(untrusted, start) == bisect.bisect_left(untrusted, end):
                tokens += self._encode_plainly(text, stretch_start, start) if is_forged else stretch
                tokens.append(token)
                stretch, stretch_start, is_forged = [], end, False
            else:
                stretch.append(token)
                is_forged |= is_control
        return tokens + (self._encode_plainly(text, stretch_start, len(text)) if is_forged else stretch)

    def _escape_starts(self, text: str) -> str:
        escaped = self._starts.sub(ESCAPE, text)
        if self._normalizer is None or not self._starts.search(self._normalizer.normalize_str(text)):
            return escaped
        # Such tokens are matched after the normalizer, which may make one of other characters, such as wide brackets.
        changed = (
            each for each in set(text) if not each.isspace() and each not in self._normalizer.normalize_str(each)
        )
        return escaped.translate({ord(each): ESCAPE + each for each in changed})

    def _may_continue_token(self, head: str) -> bool:
        at = bisect.bisect_left(self._sorted_endings, head)
        is_inside = any(ending.startswith(head) for ending in self._sorted_endings[at : at + 1])
        return is_inside or any(head[:length] in self._endings for length in range(1, len(head)))

    def _encode_plainly(self, text: str, start: int, end: int) -> list[int]:
        plain, own_ids = self._plain
        # A tokenizer may add a space at the start of a text, but not after an added token.
        lead, stretch = ESCAPE if start else "", text[start:end]
        found = plain.encode_batch_fast([lead + stretch], add_special_tokens=False)[0].ids[bool(lead) :]
        tokens = [own_ids.get(token, token) for token in found]
        # A Unigram or word-level vocabulary yields control tokens by itself. The unknown token may be a true one.
        spellings = {
            token: [piece.id for character in content for piece in plain.model.tokenize(character)]
            for token in self._controls.keys() & set(tokens)
            if (content := self._controls[token].content) in stretch
        }
        return [piece for token in tokens for piece in spellings.get(token, (token,))]

    @functools.cached_property
    def _plain(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """The pipeline without the control tokens, and the true ids of its added tokens. It shares the vocabulary."""
        plain = tokenizers.Tokenizer(self._backend.model)
        plain.normalizer, plain.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        ordinary = {at: token for at, token in self._added.items() if at not in self._controls}
        plain.add_tokens([*ordinary.values(), tokenizers.AddedToken(ESCAPE, normalized=False)])
        return plain, {plain.token_to_id(token.content): at for at, token in ordinary.items()}


def _is_control(token: tokenizers.AddedToken, template: str) -> bool:
    if token.special:
        return True
    text = token.content
    return bool(_BRACKETED.fullmatch(text)) and (text in template or not _HTML_TAG.fullmatch(text))


def _any_start(texts: Collection[str]) -> str:
    """A pattern for any of the texts, or the start of one at the end. It is a trie, since there may be thousands."""
    branches = []
    for first, group in itertools.groupby(sorted(texts), lambda text: text[0]):
        rests = [text[1:] for text in group]
        branches.append(re.escape(first) + ("" if "" in rests else rf"(?:{_any_start(rests)}|\s*+\Z)"))
    return "|".join(branches)
