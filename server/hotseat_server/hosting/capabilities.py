"""What a model offers its clients, and what they lose when another takes its place."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import NamedTuple

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.prepared import Prepared
from hotseat_server.http.errors import ApiError
from hotseat_spec.settings import NO_CHAT_TEMPLATE


class Capability(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    EMBEDDINGS = "embeddings"
    RERANK = "rerank"


# For each capability, an entry of rollout.checks that a model without it fails.
_GUARDS: Mapping[str, str] = {
    Capability.CHAT: '{messages: [{role: user, content: Hi}], expect: "."}',
    Capability.COMPLETIONS: '{prompt: Hello, expect: "."}',
    Capability.EMBEDDINGS: "{prompt: A kitten sleeps., near: A cat is napping., far: Shares fell on Monday.}",
    Capability.RERANK: "{prompt: Where do cats sleep?, near: Cats nap in warm places., far: Shares fell on Monday.}",
}


class _Kind(NamedTuple):
    """The words for a kind of model."""

    description: str
    lack: str
    """What is said of a model of another kind."""
    routes: str


_KINDS: Mapping[Capability, _Kind] = {
    Capability.COMPLETIONS: _Kind("generates text", "generates no text", "/v1/chat/completions or /v1/completions"),
    Capability.EMBEDDINGS: _Kind("is an embedding model", "gives no embeddings", "/v1/embeddings"),
    Capability.RERANK: _Kind("is a reranker", "ranks no documents", "/v1/rerank or /v1/score"),
}


def capabilities_of(prepared: Prepared) -> tuple[Capability, ...]:
    if prepared.config.pooling is not None:
        return (_main_capability(prepared),)
    return (Capability.COMPLETIONS,) if why_no_chat(prepared) else (Capability.CHAT, Capability.COMPLETIONS)


def check_route(prepared: Prepared, name: str, needed: Capability) -> None:
    """Raises a 400 that names the model's own routes, unless it is of the kind that completes, embeds or reranks."""
    if (own := _main_capability(prepared)) is not needed:
        kind = _KINDS[own]
        problem = f"The model {name} {kind.description}, and {_KINDS[needed].lack}."
        raise ApiError(400, f"{problem} Use {kind.routes}, or another model.", "model", "wrong_route")


def _main_capability(prepared: Prepared) -> Capability:
    if (pooling := prepared.config.pooling) is None:
        return Capability.COMPLETIONS
    return Capability.RERANK if pooling.reranks else Capability.EMBEDDINGS


def _describe(prepared: Prepared) -> str:
    return f"It {_KINDS[_main_capability(prepared)].description}."


def why_no_chat(prepared: Prepared) -> str | None:
    """A sentence, or None for a model that can chat."""
    if prepared.config.pooling is not None:
        return _describe(prepared)
    if prepared.tokenizer.template_fault is None and prepared.tokenizer.chat_template is None:
        return "It has no chat template."
    return prepared.tokenizer.template_fault


def template_fault(prepared: Prepared) -> str | None:
    """Why the chat template is broken, and what to do. A model that pools has no use for a chat template."""
    if prepared.config.pooling is not None or prepared.tokenizer.template_fault is None:
        return None
    advice = f"Set model.chatTemplate to a template that works, or to {NO_CHAT_TEMPLATE} to serve with no chat."
    return f"{prepared.tokenizer.template_fault} {advice}"


def check_template(prepared: Prepared) -> None:
    if fault := template_fault(prepared):
        raise ModelError("BadTokenizer", fault)


def describe_loss(before: Collection[str], prepared: Prepared, source: str) -> str | None:
    """What clients could do before and cannot do with this model, if anything, and the check that would guard it."""
    if not (lost := [each for each in _GUARDS if each in before and each not in capabilities_of(prepared)]):
        return None
    why = why_no_chat(prepared) if Capability.CHAT in lost else _describe(prepared)
    return (
        f"{source} offers no {' and no '.join(lost)}, which the model before it did, so such requests now fail. {why} "
        f"To have such a switch refused, add this to rollout.checks: {_GUARDS[lost[0]]}"
    )
