"""A request that is running: it sends the sequences to the engine, and gives their output as events."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from hotseat_engine.api.errors import RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta
from hotseat_server.generation.beams import search_beams
from hotseat_server.generation.events import ChoiceUpdate, EventParser
from hotseat_server.generation.prompts import Prompt
from hotseat_server.generation.request import GenerationRequest
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_server.metrics.requests import Timer

_IndexedDeltas = AsyncGenerator[tuple[int, Delta], None]


class RunningGeneration:
    """It is bound to one revision. Choices are numbered across the prompts, with `n` for each in turn."""

    def __init__(
        self,
        request: GenerationRequest,
        model: LoadedModel,
        model_name: str,
        prompts: list[Prompt],
        timer: Timer,
        client: str,
    ) -> None:
        self.model = model
        self.model_name = model_name
        """The name to answer under."""
        self.prompts = prompts
        self.finish_reasons: set[str] = set()
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self.completion_tokens = 0
        """The count so far, over all choices."""
        self.reasoning_tokens = 0
        """The part of completion_tokens that has been parsed as reasoning so far."""
        self._request, self._timer, self._client = request, timer, client
        self._cached_tokens: dict[int, int] = {}

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached_tokens.values())

    def prompt_of(self, choice: int) -> Prompt:
        return self.prompts[choice // self._request.n]

    async def stream(self) -> AsyncGenerator[tuple[int, ChoiceUpdate], None]:
        """The update of each token as it comes, with the index of its choice. Closing this aborts the request."""
        parsers: dict[int, EventParser] = {}
        async with aclosing(self._deltas()) as deltas:
            async for choice, delta in deltas:
                if choice not in parsers:
                    parsers[choice] = self._parser(choice)
                yield choice, self._parse(parsers[choice], (delta,))

    async def collect(self) -> Iterator[ChoiceUpdate]:
        """Waits for the end, and gives one update for each choice, in order.

        The text is parsed as the iterator is read, so that the caller can do that on a thread. Only then is
        `reasoning_tokens` counted.
        """
        outputs: defaultdict[int, list[Delta]] = defaultdict(list)
        async with aclosing(self._deltas()) as deltas:
            async for choice, delta in deltas:
                outputs[choice].append(delta)
        return (self._parse(self._parser(choice), outputs[choice]) for choice in sorted(outputs))

    def _parser(self, choice: int) -> EventParser:
        return EventParser(self.prompt_of(choice), self.model, is_guided=self._request.guide is not None)

    def _parse(self, parser: EventParser, deltas: Sequence[Delta]) -> ChoiceUpdate:
        update = parser.feed(deltas)
        self.reasoning_tokens += update.reasoning_tokens
        return update

    def _deltas(self) -> _IndexedDeltas:
        request = self._request
        if request.use_beam_search and self.prompts[0].params.max_tokens != 0:
            return self._beam_search()
        return self._sample() if request.sequences_per_input == request.n else self._best_of()

    async def _submit(self, sequences: list[tuple[list[int], SamplingParams]]) -> _IndexedDeltas:
        async with aclosing(self.model.engine.generate(sequences, self._client)) as deltas:
            async for index, delta in deltas:
                if delta.refusal is not None:
                    raise RequestError(*delta.refusal)
                if delta.finish_reason == "error":
                    raise ApiError(500, "The model's output for this request is not a number.", code="model_error")
                yield index, delta

    def _count(self, prompt: int, sequence: int, delta: Delta) -> None:
        # A prompt's later sequences hit the blocks that its first one filled, so the smallest count is the true one.
        self._cached_tokens[prompt] = min(self._cached_tokens.get(prompt, delta.cached_tokens), delta.cached_tokens)
        self.completion_tokens += delta.sample is not None
        self._timer.count(sequence, len(self.prompts[prompt].tokens), delta)
        if delta.finish_reason:
            self.finish_reasons.add(delta.finish_reason)

    async def _sample(self, **changes: int) -> _IndexedDeltas:
        """Runs each prompt's sequences side by side, with consecutive seeds."""

        def nth(params: SamplingParams, number: int) -> SamplingParams:
            seeds = {"seed": (params.seed + number) % 2**64} if number and params.seed is not None else {}
            return replace(params, **seeds, **changes) if seeds or changes else params

        width = self._request.sequences_per_input
        sequences = [(prompt.tokens, nth(prompt.params, number)) for prompt in self.prompts for number in range(width)]
        async with aclosing(self._submit(sequences)) as deltas:
            async for index, delta in deltas:
                self._count(index // width, index, delta)
                yield index, delta

    async def _best_of(self) -> _IndexedDeltas:
        """Of each prompt's sequences, gives the n with the highest logprob per token."""

        def mean_logprob(deltas: list[Delta]) -> float:
            return sum(delta.sample.logprob or 0 for delta in deltas if delta.sample) / len(deltas)

        n, width = self._request.n, self._request.sequences_per_input
        outputs: list[list[Delta]] = [[] for _ in range(len(self.prompts) * width)]
        async with aclosing(self._sample(logprobs=self.prompts[0].params.logprobs or 0)) as deltas:
            async for index, delta in deltas:
                outputs[index].append(delta)
        for prompt in range(len(self.prompts)):
            ranked = sorted(outputs[prompt * width : (prompt + 1) * width], key=mean_logprob, reverse=True)
            for rank, output in enumerate(ranked[:n]):
                for delta in output:
                    yield prompt * n + rank, delta

    async def _beam_search(self) -> _IndexedDeltas:
        request, width = self._request, self._request.sequences_per_input
        for number, prompt in enumerate(self.prompts):
            beams = await search_beams(self._submit, self.model, prompt, width, request.length_penalty)
            for rank in range(request.n):
                for delta in beams[rank % len(beams)]:
                    self._count(number, number * request.n + rank, delta)
                    yield number * request.n + rank, delta
