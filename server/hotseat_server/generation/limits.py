"""Bounds what one request may ask of the engine and of this process's memory."""

from collections.abc import Sequence

from hotseat_engine.api.errors import RequestError
from hotseat_engine.api.params import MAX_LOGPROBS, SamplingParams
from hotseat_server.generation.request import MAX_SEQUENCES, GenerationRequest

# This counts the token ids and characters that a request sends to the engine, over all its sequences.
_MAX_VOLUME = 4 << 20
# Each logprob takes a few hundred bytes until the answer is sent.
_MAX_TOTAL_LOGPROBS = 2 << 20
# An answer with no max_tokens is counted as at most this long.
_ASSUMED_ANSWER_TOKENS = 32_768


def check_sequences(request: GenerationRequest) -> None:
    if (count := request.num_sequences) > MAX_SEQUENCES:
        raise RequestError(f"A request may have {MAX_SEQUENCES} sequences, and this one has {count}.", "n")


def check_choices(request: GenerationRequest, params: SamplingParams) -> None:
    if 0 < request.best_of < request.n:
        raise RequestError(f"best_of must be at least n, which is {request.n}.", "best_of")
    if not request.use_beam_search:
        return
    if 2 * request.sequences_per_input > MAX_LOGPROBS:
        raise RequestError(f"With use_beam_search, n and best_of may be {MAX_LOGPROBS // 2} at most.", "n")
    bans = (params.banned_tokens, params.banned_strings, params.token_ban_ranges)
    if params.grammar or params.logit_bias or any(bans):
        problem = "use_beam_search cannot be used with structured output, strict or forced tools, logit_bias or bans."
        raise RequestError(problem, "use_beam_search")


def check_volume(request: GenerationRequest, prompts: Sequence[list[int]], params: SamplingParams) -> None:
    count = request.num_sequences
    texts = (*params.stop, *params.banned_strings, *params.dry_sequence_breakers, params.grammar or "")
    per_sequence = sum(map(len, texts)) + sum(len(tokens) for _, tokens in params.token_lists())
    if count * per_sequence + request.sequences_per_input * sum(map(len, prompts)) > _MAX_VOLUME:
        problem = f"Its {count} sequences have over {_MAX_VOLUME} tokens and characters of prompts and rules"
        raise RequestError(f"The request is too large. {problem}.", "n")


def check_logprobs(
    request: GenerationRequest, prompts: Sequence[list[int]], params: SamplingParams, max_model_len: int
) -> None:
    count = 0 if params.prompt_logprobs is None else sum(map(len, prompts)) * (params.prompt_logprobs + 1)
    if params.logprobs is not None:
        answer = min(max_model_len, _ASSUMED_ANSWER_TOKENS) if params.max_tokens is None else params.max_tokens
        count += len(prompts) * answer * (params.logprobs + 1)
    if request.sequences_per_input * count > _MAX_TOTAL_LOGPROBS:
        advice = "Ask for fewer, or lower n or max_tokens."
        raise RequestError(f"The request may come to over {_MAX_TOTAL_LOGPROBS} logprobs. {advice}", "logprobs")
