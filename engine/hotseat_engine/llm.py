"""The engine as a library, in the caller's process."""

import itertools
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy
from msgspec.structs import replace
from numpy.typing import NDArray

from hotseat_engine.adapters.info import AdapterInfo
from hotseat_engine.adapters.read import read_adapter
from hotseat_engine.api.errors import ModelError, RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta, FinishReason, Request, Sample, Stats
from hotseat_engine.decoding.engine import Engine
from hotseat_engine.embedding import pairs, vectors
from hotseat_engine.embedding.embedder import Embedder
from hotseat_engine.loading.chat_template import check_syntax
from hotseat_engine.loading.formats.tensor_files import without_mapping
from hotseat_engine.loading.machine import find_machine
from hotseat_engine.loading.prepare import prepare
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.spec.stamps import check_unchanged
from hotseat_spec.manifest import parse_spec
from hotseat_spec.settings import ModelSettings

Prompt = str | Sequence[int]
_KINDS = {"generate": "This model generates text", "embed": "This is an embedding model", "score": "This is a reranker"}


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
    """A loaded model, for use by one thread at a time. As a context manager it closes itself."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """Loads a hub model or a folder. `settings` are the fields of spec.model and spec.engine, in snake_case."""
        model_settings = {name: settings.pop(name) for name in list(settings) if name in ModelSettings.model_fields}
        spec = parse_spec({"model": {**model_settings, "source": os.fspath(model)}, "engine": settings})
        cache = WeightCache()
        prepared = prepare(spec.only_model, spec.engine, find_machine(spec.engine.device), cache=cache)
        check_syntax(prepared.tokenizer, spec.only_model)
        try:
            # The server loads in a process that it can afford to lose to a SIGBUS, but this one is the caller's.
            with without_mapping():
                self._engine = Embedder(prepared) if prepared.config.pooling else Engine(prepared)
        except ModelError:
            check_unchanged(prepared.file_stamps)
            raise
        self._prepared = self._engine.prepared
        cache.hold_only(())
        self._model = spec.only_model
        self._adapters: dict[str, AdapterInfo] = {}
        self._is_closed = False
        self._ids = itertools.count()
        self._inboxes: dict[int, deque[Delta]] = {}
        self.tokenizer = self._engine.tokenizer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the processes of any worker ranks. The LLM takes no requests afterwards."""
        if not self._is_closed:
            self._is_closed = True
            self._engine.close()

    @property
    def backend(self) -> str:
        """The kernel back end in use."""
        return self._engine.backend

    def stats(self) -> Stats:
        return self._engine.stats()

    @property
    def adapters(self) -> list[str]:
        """The names of the loaded adapters."""
        return list(self._adapters)

    def load_adapter(self, name: str, source: str | os.PathLike[str], revision: str | None = None) -> None:
        """Loads a PEFT LoRA adapter or soft prompt for SamplingParams(adapter=name), in place of any of that name."""
        self._check_open()
        fields = {"name": name, "source": os.fspath(source), "revision": revision}
        (adapter,) = parse_spec({"model": self._model, "adapters": [fields]}).adapters
        cache = WeightCache()
        try:
            info, tensors = read_adapter(adapter, self._prepared, cache, self._model.allow_pickle)
        finally:
            cache.hold_only(())
        assert isinstance(self._engine, Engine)
        self._engine.load_adapter(info.key, tensors)
        before, self._adapters[name] = self._adapters.get(name), info
        self._unload_if_unused(before)

    def unload_adapter(self, name: str) -> None:
        """Streams that have already begun with the adapter keep it until they end."""
        self._check_open()
        self._adapter(name)
        self._unload_if_unused(self._adapters.pop(name))

    def embed(
        self,
        inputs: Sequence[Prompt],
        dimensions: int | None = None,
        truncate: bool = False,
        prompt_name: str | None = None,
    ) -> NDArray[numpy.float32]:
        """A row for each text or list of token ids. `truncate` cuts the end off one that is too long."""
        self._check_kind("embed", "gives no embeddings")
        if isinstance(inputs, str):
            raise RequestError("embed takes a list of texts, not one string.", "inputs")
        vectors.check_dimensions(self._prepared, dimensions)
        max_tokens = self._prepared.plan.max_model_len if truncate else None
        prompts = vectors.tokenize_inputs(self._prepared, self.tokenizer, inputs, max_tokens, prompt_name)
        return vectors.as_matrix(self._prepared, self._pool(prompts), dimensions)

    def score(
        self, query: str, documents: Sequence[str], instruction: str | None = None, truncate: bool = True
    ) -> list[float]:
        """A reranker's score for each document, from 0 to 1. `truncate` cuts a pair that is too long."""
        self._check_kind("score", "ranks no documents")
        if isinstance(documents, str):
            raise RequestError("score takes a list of documents, not one string.", "documents")
        texts, limits = [(query, document) for document in documents], pairs.PairLimits(truncate)
        prompts = pairs.tokenize_pairs(self._prepared, self.tokenizer, texts, limits, instruction)
        return list(map(pairs.as_score, self._pool(prompts)))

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

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams | None = None,
        *,
        allow_special_tokens: bool = False,
    ) -> Completion:
        """The assistant's next message. A user's or a tool's text becomes a control token only if that is allowed."""
        self._check_generates()
        tokens = self.tokenizer.encode_chat(messages, allow_special_tokens=allow_special_tokens)
        return self.generate([tokens], params)[0]

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Iterator[Delta]:
        """A delta for each token. Streams that are open together share steps, and closing one aborts its request."""
        return self._run([self._request(prompt, params or SamplingParams())])

    def _request(self, prompt: Prompt, params: SamplingParams) -> Request:
        self._check_generates()
        tokens = self.tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
        adapter = None if params.adapter is None else self._adapter(params.adapter)
        self._prepared.check(tokens, params, adapter.soft_tokens if adapter else 0)
        return Request(next(self._ids), tokens, replace(params, adapter=adapter.key) if adapter else params)

    def _check_generates(self) -> None:
        self._check_kind("generate", "generates no text")

    def _check_kind(self, method: str, lack: str) -> None:
        config = self._prepared.config
        own = "score" if config.reranks else "embed" if config.pooling else "generate"
        if own != method:
            raise RequestError(f"{_KINDS[own]}, and {lack}. Use {own}.")

    def _pool(self, inputs: Sequence[vectors.Tokenized]) -> list[bytes]:
        requests = [Request(next(self._ids), *each) for each in vectors.with_params(inputs)]
        found = {delta.request_id: delta.embedding or b"" for delta in self._run(requests)}
        return [found[request.id] for request in requests]

    def _check_open(self) -> None:
        if self._is_closed:
            raise RequestError("This LLM is closed.")

    def _adapter(self, name: str) -> AdapterInfo:
        if name not in self._adapters:
            loaded = ", ".join(self._adapters) or "none"
            raise RequestError(f"The adapter {name!r} is not loaded. Loaded: {loaded}.", "adapter")
        return self._adapters[name]

    def _unload_if_unused(self, adapter: AdapterInfo | None) -> None:
        # Two names with the same weights share one key in the engine.
        if adapter is not None and all(each.key != adapter.key for each in self._adapters.values()):
            assert isinstance(self._engine, Engine)
            self._engine.unload_adapter(adapter.key)

    def _run(self, requests: Sequence[Request]) -> Iterator[Delta]:
        self._check_open()
        inbox: deque[Delta] = deque()
        try:
            for request in requests:
                self._inboxes[request.id] = inbox
                self._engine.add(request)
            unfinished = len(requests)
            while unfinished:
                while not inbox:
                    self._check_open()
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
        text=text,
        samples=samples,
        finish_reason=last.finish_reason,
        prompt_tokens=request.prompt,
        cached_tokens=last.cached_tokens,
        stop_reason=last.stop_reason,
        prompt_samples=deltas[0].prompt_samples,
    )
