"""Fits earlier calls and their results to a template, or writes them as text for one that has no place for them."""

import contextlib
import itertools
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hotseat_engine.tokenization.traits import SHORT_ID_LENGTH, TemplateTraits
from hotseat_server.chat.answers.layout import CallFormat
from hotseat_server.chat.answers.values import mend_object
from hotseat_server.chat.messages import ChatMessage, PastToolCall
from hotseat_server.chat.template_formats import TemplateFormats

# A small model that is only shown a result makes the same call again.
_AFTER_RESULTS = "Now answer in plain words, using what was returned. Call another function only if you need more."


def link_results(messages: Sequence[ChatMessage], formats: TemplateFormats) -> Iterator[ChatMessage]:
    """Gives the calls ids and arguments that the template takes, and each result the id and the name of its call."""
    ids = formats.detected or formats.calls
    if formats.traits.short_ids:
        ids = replace(ids, id_length=SHORT_ID_LENGTH)
    takes_text = formats.template_writes_calls and formats.traits.broken_arguments
    # Some clients repeat ids, or send none.
    unanswered: defaultdict[str, deque[PastToolCall]] = defaultdict(deque)
    for message in messages:
        if message.role == "tool" and (waiting := unanswered[message.tool_call_id]):
            call = waiting.popleft()
            yield replace(message, tool_call_id=call.id, extra={"name": call.name, **message.extra})
        elif message.role == "tool":
            yield replace(message, tool_call_id=ids.fit_id(message.tool_call_id, str(message.extra.get("name", ""))))
        elif message.tool_calls:
            unanswered.clear()
            calls = [
                replace(call, id=ids.fit_id(call.id, call.name, index), arguments=_usable(call.arguments, takes_text))
                for index, call in enumerate(message.tool_calls)
            ]
            for given, call in zip(message.tool_calls, calls, strict=True):
                unanswered[given.id].append(call)
            yield replace(message, tool_calls=calls)
        else:
            yield message


def write_as_text(messages: Sequence[ChatMessage], formats: TemplateFormats) -> Iterator[ChatMessage]:
    """Turns the calls and the results that the template would not show into text of the assistant and the user."""
    traits, writes_calls = formats.traits, formats.template_writes_calls
    # A template that knows no tools may still print any role, but its model has never seen this one.
    shows_results = traits.results and (traits.tools or writes_calls)
    for message, results in _with_results(messages):
        if message and message.tool_calls and not writes_calls:
            yield _with_calls_as_text(message, formats.calls)
        elif message:
            yield message
        if shows_results and (traits.results_without_calls or (message and message.tool_calls)):
            yield from results
        elif results:
            texts = (f"The function {_name(result)}returned:\n{result.content}" for result in results)
            yield ChatMessage(role="user", content="\n\n".join([*texts, _AFTER_RESULTS]))


def fit_calls(messages: Sequence[ChatMessage], traits: TemplateTraits) -> Iterator[ChatMessage]:
    """Splits a message that has more than the template shows of one: several calls, or text beside them."""
    for message, results in _with_results(messages):
        if message is None or not message.tool_calls:
            yield from filter(None, [message, *results])
            continue
        calling, answers = message, results
        if message.content and not traits.text_with_calls:
            calling = replace(message, content="")
            if traits.text_before_calls or not results:
                yield replace(message, tool_calls=())
                calling = replace(calling, reasoning="")
            else:
                noted = f"(With this call you said: {message.content})\n{results[0].content}"
                answers = [replace(results[0], content=noted), *results[1:]]
        elif message.content and message.reasoning and not traits.reasoning_with_text_and_calls:
            calling = replace(message, content="", reasoning=f"{message.reasoning}\n\n{message.content}")
        yield from [calling, *answers] if traits.several_calls else _one_call_each(calling, answers, traits)


def _one_call_each(message: ChatMessage, results: list[ChatMessage], traits: TemplateTraits) -> list[ChatMessage]:
    first, *others = message.tool_calls
    calls = [replace(message, tool_calls=[first])]
    calls += (replace(message, content="", reasoning="", tool_calls=[call]) for call in others)
    if not traits.results_named_by_last_call:
        return calls + results
    places = {call.id: at for at, call in enumerate(message.tool_calls)}
    is_by_id = len(places) == len(calls)
    placed = [(places.get(each.tool_call_id, at) if is_by_id else at, each) for at, each in enumerate(results)]
    return [each for _, each in sorted([*enumerate(calls), *placed], key=lambda pair: pair[0])]


def _with_results(messages: Sequence[ChatMessage]) -> list[tuple[ChatMessage | None, list[ChatMessage]]]:
    """Each message that is no result, with the results that follow it. None stands before results at the start."""
    found: list[tuple[ChatMessage | None, list[ChatMessage]]] = [(None, [])]
    for is_result, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            found[-1][1].extend(group)
        else:
            found += ((message, []) for message in group)
    return found


def _with_calls_as_text(message: ChatMessage, call_format: CallFormat) -> ChatMessage:
    calls = call_format.write((call.name, call.arguments) for call in message.tool_calls)
    return replace(message, content="\n".join(filter(None, [message.content, calls])), tool_calls=())


def _name(result: ChatMessage) -> str:
    return f"{result.extra['name']} " if result.extra.get("name") else ""


def _usable(arguments: Any, takes_text: bool) -> Any:
    """Most templates fail on arguments that are no object, and the client would send them again on every turn."""
    if isinstance(arguments, Mapping):
        return arguments
    if not arguments:
        return {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    if mended := mend_object(text):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(mended)
    return text if takes_text else {"arguments": text}
