"""Logprobs in OpenAI's shapes, which KoboldCpp uses too."""

import codecs
from collections.abc import Sequence

from hotseat_engine.api.request import Sample
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.http.reply import Json


class LogprobWriter:
    """Writes the logprobs of one choice, at once or in pieces."""

    def __init__(self, tokenizer: Tokenizer, as_ids: bool = False, starts_text: bool = False) -> None:
        """`starts_text` says that the prompt has no text, after which a decoder may strip the output's first space."""
        self._starts_text = starts_text
        self._tokenizer = tokenizer
        self._as_ids = as_ids
        self._offset = 0
        self._prompt, self._prompt_tokens = "", 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def expect_prompt(self, text: str, count: int) -> None:
        """Says that the next `count` samples are the prompt's, which is echoed as `text`."""
        self._prompt, self._prompt_tokens = text, count

    def for_completion(self, samples: Sequence[Sample], hides_special: bool = True) -> Json:
        offsets, names = [], []
        for sample in samples:
            offsets.append(self._offset)
            text = self._advance(sample.token, hides_special)
            is_special = sample.token in self._tokenizer.special_ids
            names.append(self._name(sample.token) if self._as_ids or is_special else text)
        return {
            "tokens": names,
            "token_logprobs": [sample.logprob for sample in samples],
            "top_logprobs": [
                None if sample.logprob is None else self._top(sample, name)
                for sample, name in zip(samples, names, strict=True)
            ],
            "text_offset": offsets,
        }

    def for_chat(self, samples: Sequence[Sample]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(token))}

        return {
            "content": [
                entry(sample.token, sample.logprob) | {"top_logprobs": [entry(*top) for top in sample.top_logprobs]}
                for sample in samples
            ]
        }

    def for_prompt(self, samples: Sequence[Sample], count: int) -> list[Json | None]:
        """vLLM's `prompt_logprobs`."""

        def by_id(sample: Sample) -> Json:
            ranked = [(*top, rank) for rank, top in enumerate(sample.top_logprobs[:count], 1)]
            return {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": self._name(token)}
                for token, logprob, rank in [(sample.token, sample.logprob, sample.rank), *ranked]
            }

        return [None if sample.logprob is None else by_id(sample) for sample in samples]

    def _advance(self, token: int, hides_special: bool) -> str:
        """Moves the text offset past a token, and returns the text that the token completes."""
        text = self._decoder.decode(self._tokenizer.token_bytes(token))
        is_special = token in self._tokenizer.special_ids
        if not self._prompt_tokens:
            if is_special and hides_special:
                return ""
            if self._starts_text and not self._tokenizer.decode([token]).startswith(" "):
                text = text.removeprefix(" ")
            self._starts_text = False
            self._offset += len(text)
            return text
        # The tokenizer may have added BOS, and a space before a word.
        if not self._prompt.startswith(text, self._offset):
            text = "" if is_special else text.removeprefix(" ")
        self._prompt_tokens -= 1
        self._offset = min(self._offset + len(text), len(self._prompt)) if self._prompt_tokens else len(self._prompt)
        return text

    def _top(self, sample: Sample, name: str) -> Json:
        top: Json = {}
        for token, logprob in [*sample.top_logprobs, (sample.token, sample.logprob)]:
            # Of tokens that read the same, the likeliest keeps the key.
            top.setdefault(name if token == sample.token else self._name(token), logprob)
        if name != self._name(sample.token):
            top[name] = sample.logprob  # Its space was left out, so another token may read the same.
        return top

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._tokenizer.token_bytes(token).decode(errors="replace")
