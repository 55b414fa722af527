"""Decides what each new token adds to a request's text, and whether it is the last."""

from collections.abc import Sequence

from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import FinishReason
from hotseat_engine.spec.prepared import Prepared
from hotseat_engine.tokenization.detokenizer import TextStream, Thought
from hotseat_engine.tokenization.tokenizer import Tokenizer


class OutputProcessor:
    def __init__(
        self,
        prepared: Prepared,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        soft_tokens: int = 0,
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        room = prepared.plan.max_model_len - len(prompt) - soft_tokens
        self.max_tokens = room if params.max_tokens is None else params.max_tokens
        hidden = tokenizer.special_ids.difference(params.shown_tokens) if params.skip_special_tokens else frozenset()
        # A hidden token never shows in the text, yet clients give such tags as stop strings.
        tags = {token: stop for stop in params.stop if (token := tokenizer.backend.token_to_id(stop)) in hidden}
        tags = {token: stop for token, stop in tags.items() if token < prepared.config.vocab_size}
        self._stop_tokens: dict[int, str | int] = tags | {token: token for token in params.stop_token_ids}
        # Once a grammar is complete, nothing else may follow.
        eos = () if params.ignore_eos and params.grammar is None else prepared.eos_tokens
        self.end_tokens = frozenset((*self._stop_tokens, *eos))
        self._params = params
        self._count = 0
        thought = Thought(params.thought_opener, params.thought_closer) if params.thought_closer else None
        keep_stop = params.include_stop_str_in_output
        self._text = TextStream(tokenizer.backend, prompt, params.stop, keep_stop, hidden, thought)

    def add(self, token: int) -> str:
        self._count += 1
        ended, full = token in self.end_tokens, self._count >= self.max_tokens
        is_shown = not ended or self._params.include_stop_str_in_output
        text = self._text.add(token, may_stop=self._count > self._params.min_tokens) if is_shown else ""
        if ended or full:
            text += self._text.finish()
        if ended or self._text.stopped is not None:
            self.finish_reason = "stop"
            self.stop_reason = self._text.stopped or self._stop_tokens.get(token)
        elif full:
            self.finish_reason = "length"
        return text
