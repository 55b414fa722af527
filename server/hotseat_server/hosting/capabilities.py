"""What a model offers its clients, and what they lose when another takes its place."""

from collections.abc import Collection, Mapping
from enum import StrEnum

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.prepared import Prepared
from hotseat_spec.settings import NO_CHAT_TEMPLATE


class Capability(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    EMBEDDINGS = "embeddings"


# For each capability, an entry of rollout.checks that a model without it fails.
_GUARDS: Mapping[str, str] = {
    Capability.CHAT: '{messages: [{role: user, content: Hi}], expect: "."}',
    Capability.COMPLETIONS: '{prompt: Hello, expect: "."}',
    Capability.EMBEDDINGS: "{prompt: A kitten sleeps., near: A cat is napping., far: Shares fell on Monday.}",
}


def capabilities_of(prepared: Prepared) -> tuple[Capability, ...]:
    if prepared.config.pooling is not None:
        return (Capability.EMBEDDINGS,)
    return (Capability.COMPLETIONS,) if why_no_chat(prepared) else (Capability.CHAT, Capability.COMPLETIONS)


def why_no_chat(prepared: Prepared) -> str | None:
    """A sentence, or None for a model that can chat."""
    if prepared.config.pooling is not None:
        return "It is an embedding model."
    if prepared.tokenizer.template_fault is None and prepared.tokenizer.chat_template is None:
        return "It has no chat template."
    return prepared.tokenizer.template_fault


def template_fault(prepared: Prepared) -> str | None:
    """Why the chat template is broken, and what to do. An embedding model has no use for a template."""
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
    why = why_no_chat(prepared) if Capability.EMBEDDINGS not in lost else "It generates text."
    return (
        f"{source} offers no {' and no '.join(lost)}, which the model before it did, so such requests now fail. {why} "
        f"To have such a switch refused, add this to rollout.checks: {_GUARDS[lost[0]]}"
    )
