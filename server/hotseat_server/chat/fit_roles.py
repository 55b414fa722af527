"""Fits the order of a conversation's roles to what its template takes.

No text is dropped. Messages are changed only where the template needs that, and are never moved, so that the prompt of
one turn is the start of the next turn's.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hotseat_engine.tokenization.traits import TemplateTraits
from hotseat_server.chat.messages import ChatMessage


def fit_roles(messages: Sequence[ChatMessage], traits: TemplateTraits, *, has_tools: bool) -> list[ChatMessage]:
    count = sum(1 for _ in itertools.takewhile(lambda message: message.role == "system", messages))
    leading, rest = list(messages[:count]), list(messages[count:])
    if not (traits.system and traits.later_system):
        rest = [replace(message, role="user") if message.role == "system" else message for message in rest]
    if leading and not traits.system:
        question = rest[:1] if rest and rest[0].role == "user" else []
        leading, rest = [], [replace(_joined(leading + question), role="user"), *rest[len(question) :]]
    elif leading and not traits.several_systems:
        leading = [_joined(leading)]
    if _needs_user_first(rest, traits, has_tools):
        rest.insert(0, ChatMessage(role="user"))
    if not traits.repeated_roles:
        rest = list(_without_repeats(rest))
    if not traits.user_after_results:
        rest = list(_with_answers_to_results(rest))
    questions = [at for at, message in enumerate(rest) if message.role == "user"]
    if traits.system_in_last_user and leading and questions and rest[-1].role != "user":
        # This is where the template put it while that message was the last.
        leading, rest[questions[-1]] = [], replace(_joined([*leading, rest[questions[-1]]]), role="user")
    if not traits.empty_content:
        rest = [each if each.content or each.tool_calls else replace(each, content=" ") for each in rest]
    return leading + rest


def _needs_user_first(messages: Sequence[ChatMessage], traits: TemplateTraits, has_tools: bool) -> bool:
    first = messages[0] if messages else None
    if first and first.role == "assistant" and not (traits.calls_first if first.tool_calls else traits.assistant_first):
        return True
    takes_no_user = traits.no_user and (traits.tools_without_user or not has_tools)
    return not takes_no_user and all(message.role != "user" for message in messages)


def _without_repeats(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    for role, group in itertools.groupby(messages, lambda message: message.role):
        run = list(group)
        yield from run if role == "tool" else [_joined(run)]


def _with_answers_to_results(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """Mistral's templates count neither calls nor results as the assistant's turn."""
    awaits_answer = False
    for message in messages:
        if awaits_answer and message.role == "user":
            yield ChatMessage(role="assistant")
        yield message
        awaits_answer = message.role == "tool" or bool(message.tool_calls)


def _joined(messages: Sequence[ChatMessage]) -> ChatMessage:
    return replace(
        messages[0],
        content="\n\n".join(message.content for message in messages if message.content),
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning),
        tool_calls=[call for message in messages for call in message.tool_calls],
        extra={name: value for message in reversed(messages) for name, value in message.extra.items()},
    )
