"""Finds out what a chat template shows and what it refuses, by rendering sample conversations."""

import json
import re
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

Message = dict[str, Any]
Render = Callable[..., str]
"""Takes the messages and the options of `render_chat`."""

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
SHORT_ID_LENGTH = 9
SAMPLE_CALL_NAME = "get_forecast"
SAMPLE_ARGUMENTS = {"city": "Tromso", "days": 3}


class TemplateTraits(Struct, frozen=True, kw_only=True):
    """A flag that names a part of a conversation is true if the template takes that part and shows it in its place."""

    system: bool = True
    several_systems: bool = True
    later_system: bool = True
    system_in_last_user: bool = False
    """The system message is shown only if the last message is the user's."""
    no_user: bool = True
    assistant_first: bool = True
    repeated_roles: bool = True
    empty_content: bool = True

    tools: bool = False
    tools_in_system: bool = False
    """The tools are read as JSON text from a field of the system message."""
    tools_without_user: bool = True
    schema_references: bool = True
    keywords_as_parameters: bool = True
    """A parameter may have the name of a schema's keyword, such as description."""

    calls: bool = False
    calls_first: bool = True
    several_calls: bool = True
    text_with_calls: bool = True
    text_before_calls: bool = True
    """A message of calls may follow one of text."""
    null_content: bool = False
    """A message of calls needs None as its content, or an empty answer is shown too."""
    json_arguments: bool = False
    """Arguments must be JSON text, and not an object."""
    broken_arguments: bool = True
    short_ids: bool = False
    """A call's id must have SHORT_ID_LENGTH characters."""

    results: bool = False
    results_without_calls: bool = True
    results_named_by_last_call: bool = False
    user_after_results: bool = True

    reasoning: Literal["field", "part"] | None = None
    """Whether earlier reasoning is read from a field of the message, or from a part of its content."""
    reasoning_with_text_and_calls: bool = True
    efforts: tuple[str, ...] = REASONING_EFFORTS
    """The values of reasoning_effort that are not refused."""

    tools_sample: str = ""
    """The prompt for a question with one tool."""
    call_sample: str = ""
    """The same question, answered with the sample call."""
    reasoning_sample: str = ""
    """The same question, answered with reasoning."""


def _says(role: str, content: Any, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def _tool(properties: dict[str, Any], **keywords: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties), **keywords}
    return {
        "type": "function",
        "function": {"name": SAMPLE_CALL_NAME, "description": "Quince", "parameters": parameters},
    }


# No template has these words by itself.
_SYSTEM, _OTHER_SYSTEM = _says("system", "Saffron"), _says("system", "Sorrel")
_USER, _OTHER_USER = _says("user", "Marmalade"), _says("user", "Molasses")
_ANSWER, _OTHER_ANSWER = _says("assistant", "Anise"), _says("assistant", "Arrowroot")
_THOUGHT, _RESULT, _OTHER_RESULT, _OTHER_NAME = "Tarragon", "Rhubarb", "Radicchio", "get_tides"
_VALUE = str(SAMPLE_ARGUMENTS["city"])
_TEXT_SCHEMA = {"type": "string", "description": "Quinoa"}
_TOOLS = [_tool({"city": _TEXT_SCHEMA, "days": {"type": "integer", "description": "Quark"}})]


def probe_template(render: Render) -> TemplateTraits:
    """Renders some forty short conversations. It sets no limit on their time or memory."""
    return _Probe(render).traits()


class _Probe:
    def __init__(self, render: Render) -> None:
        self._render = render
        self._needs_system = False
        self._id_prefix = ""
        self._arguments: Any = SAMPLE_ARGUMENTS

    def traits(self) -> TemplateTraits:
        question = self._text([_USER])
        if question and "marmalade" not in question.lower():
            # Nothing can be learnt from a template that ignores what is said.
            return TemplateTraits(tools_sample=question)
        self._needs_system = not question and self._shows([_SYSTEM, _USER])
        tools_sample = self._with_tools(_USER)
        found = self._role_traits() if question or self._needs_system else {}
        if "Quince" in tools_sample or SAMPLE_CALL_NAME in tools_sample:
            found |= self._tool_traits()
        elif "Quince" in (in_system := self._text([_SYSTEM | {"tools": json.dumps(_TOOLS)}, _USER])):
            found |= {"tools": True, "tools_in_system": True}
            tools_sample = in_system
        found |= self._call_traits()
        if found["calls"]:
            found |= self._traits_of_shown_calls()
        found |= self._reasoning_traits(found["calls"])
        efforts = tuple(each for each in REASONING_EFFORTS if self._text([_USER], variables={"reasoning_effort": each}))
        return TemplateTraits(**found, efforts=efforts or REASONING_EFFORTS, tools_sample=tools_sample)

    def _role_traits(self) -> dict[str, Any]:
        later = self._text([_SYSTEM, _USER, _ANSWER, _OTHER_SYSTEM, _OTHER_USER]).lower()
        has_system = self._shows([_SYSTEM, _USER])
        answered = self._text([_SYSTEM, _USER, _ANSWER]).lower()
        return {
            "system": has_system,
            "several_systems": self._shows([_SYSTEM, _OTHER_SYSTEM, _USER]),
            "later_system": "saffron" in later and _in_order(later, "anise", "sorrel", "molasses"),
            "system_in_last_user": has_system and "marmalade" in answered and "saffron" not in answered,
            "no_user": self._shows([_SYSTEM]),
            "assistant_first": self._shows([_ANSWER, _USER]),
            "repeated_roles": self._shows([_USER, _OTHER_USER]) and self._shows([_USER, _ANSWER, _OTHER_ANSWER, _USER]),
            "empty_content": bool(self._text([_says("user", ""), _says("assistant", ""), _USER]))
            or not self._text([_USER, _ANSWER, _USER]),
        }

    def _tool_traits(self) -> dict[str, Any]:
        definitions = {"$defs": {"a": {"type": "object", "properties": {"quinoa": _TEXT_SCHEMA}}}}
        referring = _tool({"city": {"$ref": "#/$defs/a"}}, **definitions)
        plainly_named, keyword_named = (
            "Quinoa" in self._text([_USER], tools=[_tool({name: _TEXT_SCHEMA})]) for name in ("city", "description")
        )
        return {
            "tools": True,
            "tools_without_user": SAMPLE_CALL_NAME in self._with_tools(_SYSTEM),
            "schema_references": not plainly_named or "quinoa" in self._text([_USER], tools=[referring]),
            "keywords_as_parameters": not plainly_named or keyword_named,
        }

    def _call_traits(self) -> dict[str, Any]:
        """Also settles the form of the calls in later samples."""
        if _VALUE not in (text := self._round()) or repr(SAMPLE_ARGUMENTS) in text:
            self._arguments = json.dumps(SAMPLE_ARGUMENTS)
            text = self._round()
        self._id_prefix = "call_"
        is_short = bool(text) and not self._round()
        self._id_prefix = ""
        return {
            "calls": _VALUE in text,
            "results": _RESULT in text,
            "json_arguments": _VALUE in text and isinstance(self._arguments, str),
            "short_ids": is_short,
            "results_without_calls": _RESULT in self._with_tools(_USER, _ANSWER, self._result()),
            "user_after_results": not text or bool(self._with_tools(_USER, self._call(), self._result(), _OTHER_USER)),
        }

    def _traits_of_shown_calls(self) -> dict[str, Any]:
        call, result = self._call(), self._result()
        other_call, other_result = self._call(_OTHER_NAME), self._result(_OTHER_NAME, _OTHER_RESULT)
        both = call | {"tool_calls": call["tool_calls"] + other_call["tool_calls"]}
        in_a_row = self._with_tools(_USER, call, other_call, result, other_result)
        in_pairs = self._with_tools(_USER, call, result, other_call, other_result)
        with_null = self._round(content=None)
        has_null_content = _VALUE in with_null and len(with_null) < len(self._round())
        return {
            "calls_first": _VALUE in self._with_tools(call, result, _ANSWER, _USER),
            "several_calls": _OTHER_NAME in self._with_tools(_USER, both, result, other_result),
            "results_named_by_last_call": in_a_row.count(_OTHER_NAME) != in_pairs.count(_OTHER_NAME),
            "text_with_calls": _in_order(self._round(content="Anise"), "Anise", _VALUE),
            "text_before_calls": self._takes_text_before_calls(),
            "null_content": has_null_content,
            "broken_arguments": _VALUE in self._with_tools(_USER, self._call(arguments=f"{{{_VALUE}"), result),
            "call_sample": self._answered(call | {"content": None} if has_null_content else call),
        }

    def _takes_text_before_calls(self) -> bool:
        call, result = self._call(), self._result()
        if "Anise" not in self._with_tools(_USER, _ANSWER, call, result, _OTHER_ANSWER, _USER):
            return False
        # Gemma 4's template ends the first of two such messages, and does not begin the second.
        whole_turn = len(self._answered(_ANSWER)) - len(self._text([_USER], tools=_TOOLS, add_generation_prompt=False))
        return len(self._with_tools(_USER, _ANSWER, call, result)) - len(self._round()) >= whole_turn

    def _reasoning_traits(self, shows_calls: bool) -> dict[str, Any]:
        # Many templates show reasoning only in the turn that is under way, and some only beside a call.
        message, fields = self._call() if shows_calls else _ANSWER, dict.fromkeys(REASONING_FIELDS, _THOUGHT)
        if _THOUGHT in (sample := self._answered(message | fields)):
            takes_all = not shows_calls or bool(self._round(content="Anise", **fields))
            return {"reasoning": "field", "reasoning_sample": sample, "reasoning_with_text_and_calls": takes_all}
        part = {"type": "thinking", "thinking": _THOUGHT}
        if _THOUGHT in (sample := self._answered(message | {"content": [part]})) and not re.search(
            "['\"]thinking", sample
        ):
            return {"reasoning": "part", "reasoning_sample": sample}
        return {}

    def _call(self, name: str = SAMPLE_CALL_NAME, arguments: Any = None) -> Message:
        function = {"name": name, "arguments": arguments or self._arguments}
        return _says("assistant", "", tool_calls=[{"id": self._id(name), "type": "function", "function": function}])

    def _result(self, name: str = SAMPLE_CALL_NAME, content: str = _RESULT) -> Message:
        return _says("tool", content, tool_call_id=self._id(name), name=name)

    def _id(self, name: str) -> str:
        return self._id_prefix + ("0" if name == SAMPLE_CALL_NAME else "1") * SHORT_ID_LENGTH

    def _round(self, **fields: Any) -> str:
        """A question, a call with these further fields, and its result."""
        return self._with_tools(_USER, self._call() | fields, self._result())

    def _answered(self, message: Message) -> str:
        """A question and an assistant's message. Some templates take a call only with its result."""
        text = self._text([_USER, message], tools=_TOOLS, add_generation_prompt=False)
        return text or self._with_tools(_USER, message, self._result())

    def _with_tools(self, *messages: Message) -> str:
        return self._text(list(messages), tools=_TOOLS)

    def _shows(self, messages: list[Message], **options: Any) -> bool:
        text = self._text(messages, **options).lower()
        return all(message["content"].lower() in text for message in messages)

    def _text(self, messages: list[Message], **options: Any) -> str:
        """Empty if the template fails."""
        if self._needs_system and messages[0]["role"] != "system":
            messages = [_SYSTEM, *messages]
        try:
            return self._render(messages, **options)
        except MemoryError:
            raise
        except Exception:  # A template is a program, and can raise anything.
            return ""


def _in_order(text: str, *words: str) -> bool:
    places = [text.find(word) for word in words]
    return min(places) >= 0 and places == sorted(places)
