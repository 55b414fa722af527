"""Applies a model to a plain request, which gives prompts that the engine can run."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from hotseat_engine.adapters.info import AdapterInfo
from hotseat_engine.api.errors import RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.tokenization.control_tokens import unescape
from hotseat_server.chat.messages import Conversation
from hotseat_server.chat.template import TemplatedChat
from hotseat_server.generation import limits, sampling
from hotseat_server.generation.placeholders import expand_placeholders
from hotseat_server.generation.request import FIT_CONTEXT, GenerationRequest, Input, StoryInput
from hotseat_server.generation.tokenizing import tokenize_story, tokenize_text
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import unknown_model


@dataclass(frozen=True)
class Span:
    """Positions of the context that hold given embeddings and not tokens. Today only a soft prompt makes one."""

    start: int
    length: int
    content_hash: str
    """The engine finds the embeddings by this, and the prefix cache keeps different ones apart by it."""


@dataclass(frozen=True, kw_only=True)
class Prompt:
    tokens: list[int]
    spans: tuple[Span, ...]
    params: SamplingParams
    max_answer_tokens: int
    """What the tokens and the spans leave of the context."""
    text: str | None
    """The text that was tokenized, unless there was none or it may have been cut."""
    chat: TemplatedChat | None


def choose_adapters(request: GenerationRequest, model: LoadedModel) -> Sequence[str | None]:
    """The name of each input's adapter."""
    count, given = len(request.inputs), model.adapter_for(request.model) or request.adapters
    if not given and request.default_adapter in model.adapters:
        given = request.default_adapter
    names: Sequence[str | None] = (given or [None] * count) if isinstance(given, list) else [given or None] * count
    if len(names) != count:
        raise RequestError(f"adapters has {len(names)} entries, for {count} prompts.", "adapters")
    if unknown := set(filter(None, names)) - model.adapters.keys():
        raise unknown_model(min(unknown), model.adapters, "adapters")
    return names


def build_prompts(
    request: GenerationRequest, model: LoadedModel, adapter_names: Sequence[str | None], grammar: str | None
) -> list[Prompt]:
    """Renders, tokenizes and checks every input. This is the slow part of a request, and belongs on a thread."""
    request = expand_placeholders(request, model.tokenizer)
    prepared, first = model.engine.prepared, request.inputs[0]
    chat = TemplatedChat(first, model.tokenizer, model.settings) if isinstance(first, Conversation) else None
    adapters = [model.adapters[name].info if name else None for name in adapter_names]
    spans = [_spans(adapter) for adapter in adapters]
    span_lengths = [sum(span.length for span in each) for each in spans]
    contexts = [prepared.plan.max_model_len - length for length in span_lengths]

    defaults = model.sampling_defaults()
    default_max_tokens = int(defaults.pop("max_tokens", 0)) or request.default_max_tokens
    max_tokens = _max_tokens(request, model, contexts[0])
    arguments = sampling.with_defaults(request, defaults) | sampling.ban_arguments(request, model)
    arguments |= sampling.chat_arguments(chat, model) if chat else {}
    params = SamplingParams(**arguments, grammar=grammar, max_tokens=max_tokens)
    limits.check_choices(request, params)

    is_ceiling = request.max_tokens_is_ceiling or model.settings.max_tokens_is_ceiling
    # A prompt that is cut to fit must not make way for a ceiling that no answer can reach.
    reserved = None if is_ceiling and (max_tokens or 0) >= contexts[0] else max_tokens
    inputs = [chat.render()] if chat else request.inputs
    tokenized = [
        _tokenize(request, given, model, context=_limited(request, context), max_tokens=reserved)
        for given, context in zip(inputs, contexts, strict=True)
    ]
    token_lists = [tokens for tokens, _ in tokenized]
    limits.check_volume(request, token_lists, params)

    prompts = []
    for index, (tokens, text) in enumerate(tokenized):
        room, adapter = max(contexts[index] - len(tokens), 1), adapters[index]
        if max_tokens is None and default_max_tokens:
            # A default gives way to a long prompt, where the request's own max_tokens would be an error.
            shortened = min(max(default_max_tokens, params.min_tokens), room)
            params = SamplingParams(**arguments, grammar=grammar, max_tokens=shortened)
        elif max_tokens is not None and is_ceiling:
            # With no room for min_tokens, the request is refused for its length.
            lowered = min(max_tokens, max(room, params.min_tokens))
            params = SamplingParams(**arguments, grammar=grammar, max_tokens=lowered)
        prepared.check(tokens, params, span_lengths[index])
        own = replace(params, adapter=adapter.key) if adapter else params
        prompts.append(
            Prompt(tokens=tokens, spans=spans[index], params=own, max_answer_tokens=room, text=text, chat=chat)
        )
    longest = max((prompt.params for prompt in prompts), key=lambda each: each.max_tokens or 0)
    limits.check_logprobs(request, token_lists, longest, prepared.plan.max_model_len)
    return prompts


def _spans(adapter: AdapterInfo | None) -> tuple[Span, ...]:
    return (Span(0, adapter.soft_tokens, adapter.key),) if adapter and adapter.soft_tokens else ()


def _limited(request: GenerationRequest, context: int) -> int:
    return min(request.context_limit or context, context)


def _max_tokens(request: GenerationRequest, model: LoadedModel, context: int) -> int | None:
    if not request.clamp_max_tokens:
        return request.max_tokens
    context = max(_limited(request, context), 2)
    return min(request.max_tokens or model.settings.max_length, context - max(context // 5, 1))


def _tokenize(
    request: GenerationRequest, given: Input, model: LoadedModel, *, context: int, max_tokens: int | None
) -> tuple[list[int], str | None]:
    """The tokens, and the value of `Prompt.text`."""
    if isinstance(given, StoryInput):
        room, eos_tokens = max(context - (max_tokens or 0), 1), model.engine.prepared.eos_tokens
        return tokenize_story(model.tokenizer, given, room=room, eos_tokens=eos_tokens), None
    assert not isinstance(given, Conversation)
    if (keep_last := request.keep_last_tokens) == FIT_CONTEXT:
        keep_last = max(context - (context // 5 if max_tokens is None else max_tokens), 1)
    tokens = tokenize_text(model.tokenizer, given, add_special_tokens=request.add_special_tokens, keep_last=keep_last)
    return tokens, unescape(given) if isinstance(given, str) and len(tokens) != keep_last else None
