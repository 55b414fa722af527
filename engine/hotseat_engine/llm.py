"""The engine as a library, in the caller's process."""

import itertools
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hotseat_engine.engine import Engine
from hotseat_engine.errors import ModelError, RequestError
from hotseat_engine.machine import find_machine
from hotseat_engine.params import SamplingParams
from hotseat_engine.prepare import prepare
from hotseat_engine.request import Delta, FinishReason, Request, Sample, Stats
from hotseat_engine.sources.cache import WeightCache
from hotseat_spec.manifest import parse_spec
from hotseat_spec.settings import ModelSettings

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Completion:
    text: str
    samples: list[Sample]
    """Each generated token, with its logprobs if they were asked for."""
    finish_reason: FinishReason
    prompt_tokens: list[int]
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    stop_reason: str | int | None
    """The stop string or the stop token that ended it."""
    prompt_samples: list[Sample] | None
    """The prompt's tokens with their logprobs, if prompt_logprobs was set."""

    @property
    def tokens(self) -> list[int]:
        return [sample.token for sample in self.samples]


class LLM:
    """A loaded model, for use by one thread at a time."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """Loads a hub model or a folder. `settings` are the fields of spec.model and spec.engine, in snake_case."""
        of_model = {name: settings.pop(name) for name in list(settings) if name in ModelSettings.model_fields}
        spec = parse_spec({"model": {**of_model, "source": os.fspath(model)}, "engine": settings})
        cache = WeightCache()
        self._prepared = prepare(spec.model, spec.engine, find_machine(spec.engine.device), cache=cache)
        self._engine = Engine(self._prepared)
        cache.hold_only(())
        self._ids = itertools.count()
        self._inboxes: dict[int, deque[Delta]] = {}
        self.tokenizer = self._engine.tokenizer

    @property
    def backend(self) -> str:
        """The kernel back end in use."""
        return self._engine.backend

    def stats(self) -> Stats:
        return self._engine.stats()

    def generate(
        self, prompts: Sequence[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Completion]:
        """Runs texts or lists of token ids as one batch, with the same parameters or with their own."""
        if isinstance(prompts, str):
            raise RequestError("generate takes a list of prompts, not one string.", "prompts")
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"There are {len(prompts)} prompts but {len(each)} sets of parameters.", "params")
        requests = [self._request(*pair) for pair in zip(prompts, each, strict=True)]
        deltas: dict[int, list[Delta]] = {request.id: [] for request in requests}
        for delta in self._run(requests):
            deltas[delta.request_id].append(delta)
        return [_completion(request, deltas[request.id]) for request in requests]

    def chat(self, messages: Sequence[Mapping[str, Any]], params: SamplingParams | None = None) -> Completion:
        """The assistant's next message."""
        return self.generate([self.tokenizer.encode_chat(messages)], params)[0]

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Iterator[Delta]:
        """A delta for each token. Streams that are open together share steps, and closing one aborts its request."""
        return self._run([self._request(prompt, params or SamplingParams())])

    def _request(self, prompt: Prompt, params: SamplingParams) -> Request:
        tokens = self.tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
        self._prepared.check(tokens, params)
        return Request(next(self._ids), tokens, params)

    def _run(self, requests: Sequence[Request]) -> Iterator[Delta]:
        inbox: deque[Delta] = deque()
        try:
            for request in requests:
                self._inboxes[request.id] = inbox
                self._engine.add(request)
            unfinished = len(requests)
            while unfinished:
                while not inbox:
                    for delta in self._engine.step():
                        self._inboxes[delta.request_id].append(delta)
                delta = inbox.popleft()
                if delta.refusal is not None:
                    raise RequestError(*delta.refusal)
                if delta.finish_reason == "error":
                    raise ModelError("BadWeights", "The model's output is not a number.")
                unfinished -= delta.finish_reason is not None
                yield delta
        finally:
            for request in requests:
                self._engine.abort(request.id)
                self._inboxes.pop(request.id, None)


def _completion(request: Request, deltas: Sequence[Delta]) -> Completion:
    last = deltas[-1]
    assert last.finish_reason is not None
    samples = [delta.sample for delta in deltas if delta.sample is not None]
    text = "".join(delta.text for delta in deltas)
    return Completion(
        text,
        samples,
        last.finish_reason,
        request.prompt,
        last.cached_tokens,
        last.stop_reason,
        deltas[0].prompt_samples,
    )
