"""Beam search, as one-token requests. The prefix cache makes them cheap, and the scheduler needs no part in it."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from msgspec.structs import replace

from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta, Sample
from hotseat_engine.decoding.output import OutputProcessor
from hotseat_server.generation.prompts import Prompt
from hotseat_server.hosting.loaded_model import LoadedModel

Submit = Callable[[list[tuple[list[int], SamplingParams]]], AsyncGenerator[tuple[int, Delta], None]]


@dataclass(frozen=True)
class _Beam:
    samples: tuple[Sample, ...] = ()
    logprob: float = 0.0

    @property
    def tokens(self) -> list[int]:
        return [sample.token for sample in self.samples]


async def search_beams(
    submit: Submit, model: LoadedModel, prompt: Prompt, width: int, penalty: float
) -> list[list[Delta]]:
    """The deltas of the best outputs, by their logprob over their length to the power of `penalty`."""
    params, tokenizer = prompt.params, model.tokenizer
    rules = OutputProcessor(model.engine.prepared, tokenizer, prompt.tokens, params)
    longest_stop = max((len(stop.encode()) for stop in params.stop), default=0)
    # Each step asks for twice as many candidates as there are beams, so that enough go on if half of them end.
    count = max(2 * width, params.logprobs or 0)
    step = SamplingParams(max_tokens=1, temperature=0, logprobs=count)
    step = replace(step, priority=params.priority, cache_salt=params.cache_salt, adapter=params.adapter)

    def score(beam: _Beam) -> float:
        return float(beam.logprob / len(beam.samples) ** penalty)

    def has_ended(beam: _Beam) -> bool:
        if beam.samples[-1].token in rules.end_tokens:
            return True
        tail = tokenizer.decode(beam.tokens[-longest_stop - 1 :], params.skip_special_tokens) if params.stop else ""
        if len(beam.samples) <= params.min_tokens or not any(stop in tail for stop in params.stop):
            return False
        # Only the whole text shows whether the stop is within a thought.
        output = OutputProcessor(model.engine.prepared, tokenizer, prompt.tokens, params)
        for token in beam.tokens if params.thought_closer else ():
            output.add(token)
        return not params.thought_closer or output.finish_reason == "stop"

    first: Delta | None = None
    running, ended = [_Beam()], []
    for length in range(min(rules.max_tokens, prompt.max_answer_tokens)):
        step_params = step if first else replace(step, prompt_logprobs=params.prompt_logprobs)
        candidates: list[list[_Beam]] = [[] for _ in running]
        async with aclosing(submit([(prompt.tokens + beam.tokens, step_params) for beam in running])) as deltas:
            async for index, delta in deltas:
                assert delta.sample is not None
                first, beam, top = first or delta, running[index], delta.sample.top_logprobs
                candidates[index] = [
                    _Beam((*beam.samples, Sample(token, logprob, top[: params.logprobs])), beam.logprob + logprob)
                    for token, logprob in top
                    if length >= params.min_tokens or token not in rules.end_tokens
                ]
        ranked, longer = sorted((beam for each in candidates for beam in each), key=lambda beam: -beam.logprob), []
        for rank, beam in enumerate(ranked[: 2 * width]):
            if not has_ended(beam):
                longer.append(beam)
            elif rank < width:
                ended.append(beam)
        ended, running = sorted(ended, key=score, reverse=True)[:width], longer[:width] if ranked else running
        if not longer or (len(ended) == width and score(ended[-1]) >= score(running[0])):
            running = [] if ended else running
            break
    assert first is not None
    best = sorted((beam for beam in ended + running if beam.samples), key=score, reverse=True)[:width]
    return [
        _replay(beam, first, OutputProcessor(model.engine.prepared, tokenizer, prompt.tokens, params)) for beam in best
    ] or [[replace(first, sample=None, text="", finish_reason="length")]]


def _replay(beam: _Beam, first: Delta, output: OutputProcessor) -> list[Delta]:
    """The deltas that the engine would have sent, had it generated this beam as one request."""
    deltas: list[Delta] = []
    for sample in beam.samples:
        text = output.add(sample.token)
        reason = output.finish_reason or ("length" if sample is beam.samples[-1] else None)
        scores = None if deltas else first.prompt_samples
        deltas.append(
            Delta(0, sample, text, reason, first.cached_tokens, output.stop_reason, scores, first.queue_seconds)
        )
        if reason:
            break
    return deltas
