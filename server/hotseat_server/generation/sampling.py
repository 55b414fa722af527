"""Completes a request's sampling arguments with what only the model knows: its defaults and its vocabulary."""

from collections.abc import Mapping
from typing import Any

from hotseat_engine.api.params import SamplingParams
from hotseat_server.chat.template import TemplatedChat
from hotseat_server.generation.request import GenerationRequest
from hotseat_server.hosting.loaded_model import LoadedModel

# A banned string shorter than this also bans the tokens that contain it, which saves the engine from backtracking.
_SHORT_BAN_BYTES = 12


def with_defaults(request: GenerationRequest, defaults: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {**defaults, **request.sampling}
    # Every dialect gives a list of stop strings, which is empty if the client left it out.
    arguments["stop"] = arguments.get("stop") or defaults.get("stop", ())
    has_bounds = arguments.get("dynatemp_min") or arguments.get("dynatemp_max")
    if (spread := request.temperature_spread) and not has_bounds:
        middle = arguments.get("temperature", 1.0)
        arguments |= {"dynatemp_min": max(middle - spread, 0.0), "dynatemp_max": max(middle + spread, 0.0)}
    return arguments


def ban_arguments(request: GenerationRequest, model: LoadedModel) -> dict[str, Any]:
    """This may search the whole vocabulary, and so be slow."""
    prepared, strings = model.engine.prepared, request.sampling.get("banned_strings", ())
    # The constructor checks the number and the length of the strings, before the search for them.
    SamplingParams(banned_strings=strings)
    substrings = [string for string in strings if len(string.encode()) < _SHORT_BAN_BYTES]
    bad_words = (prepared.bad_words or []) if request.ban_bad_words else []
    if request.ban_bad_words and prepared.bad_words is None:
        substrings += ["[", "]"]
    found = model.tokenizer.tokens_containing(substrings) if substrings else ()
    tokens = {token for token in found if token < prepared.config.vocab_size}
    tokens.update(request.sampling.get("banned_tokens", ()), (word[0] for word in bad_words if len(word) == 1))
    if request.ban_eos:
        tokens |= prepared.eos_tokens
    sequences = [*model.sampling_defaults().get("banned_sequences", ()), *(word for word in bad_words if len(word) > 1)]
    return {"banned_tokens": sorted(tokens), "banned_sequences": sequences}


def chat_arguments(chat: TemplatedChat, model: LoadedModel) -> dict[str, Any]:
    vocab_size = model.engine.prepared.config.vocab_size
    arguments: dict[str, Any] = {"shown_tokens": [token for token in chat.marker_tokens() if token < vocab_size]}
    if chat.conversation.forced_tools():
        # A stop would cut the forced call short.
        arguments |= {"stop": [], "stop_token_ids": []}
    return arguments


def handover_tokens(chat: TemplatedChat, model: LoadedModel) -> list[int]:
    """The tokens with which the model ends its calls, unless they end any answer already."""
    prepared = model.engine.prepared
    tokens = map(model.tokenizer.backend.token_to_id, chat.call_format.stop_markers if chat.conversation.tools else ())
    known = (token for token in tokens if token is not None and token < prepared.config.vocab_size)
    return [token for token in known if token not in prepared.eos_tokens]
