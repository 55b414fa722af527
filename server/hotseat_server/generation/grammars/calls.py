"""The grammar of an answer that calls tools, in the model's own format."""

import json
import re
from dataclasses import dataclass
from typing import Literal

from hotseat_engine.api.errors import RequestError
from hotseat_engine.grammars import explain, translate
from hotseat_server.chat.answers.layout import CallFormat
from hotseat_server.generation.grammars.arguments import Arguments
from hotseat_server.generation.grammars.rules import Rules, Terminal, Vocabulary, either, literal
from hotseat_server.generation.grammars.schemas import Schema, fit_schema, problem_of, with_layout

# Without a bound, a weak model would go on calling until the context is full.
_MAX_FORCED_CALLS = 8
# The lexer follows every tool's bare call at once, and runs out of fuel near 150 if each has many spellings.
_MAX_LOOSE_HEADS = 64
_ANY_ARGUMENTS = with_layout({"type": "object"}, lenient=True)
# Unicode's classes would cost the lexer many times as much.
_SPACE = r"[ \n]*"
_BEFORE_BARE_NAME = Terminal(
    rf'/[ \n,;]*(```[a-z_]*{_SPACE})?(\[{_SPACE})?\{{{_SPACE}("type": ?"function",{_SPACE})?'
    rf'("function": ?\{{{_SPACE})?"(name|function)": ?/'
)
_AFTER_BARE_NAME = Terminal(rf'/,{_SPACE}"(arguments|parameters|args)":/')
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.')


@dataclass(frozen=True, kw_only=True)
class Calls:
    """All that the grammar depends on. No message is part of it, so an agent's turns share one grammar."""

    layout: CallFormat
    vocabulary: Vocabulary
    tools: dict[str, tuple[Schema, bool]]
    """The parameters of each tool that may be called, and whether they are strict."""
    mode: Literal["calls", "calls_or_text"]
    is_parallel: bool
    before_text: str
    """If text has this header, it is a message of its own, and cannot lead up to a call."""


def calls_grammar(calls: Calls) -> str:
    """Lark. Raises RequestError for a strict schema that cannot be held."""
    return _Writer(calls).grammar()


class _Writer:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._layout, self._rules = calls, calls.layout, Rules(calls.vocabulary)
        self._is_parallel = calls.is_parallel and not calls.layout.one_call_per_message
        self._schemas = {name: _fitted(name, *tool) for name, tool in calls.tools.items()}
        self._arguments = {name: self._arguments_of(name) for name in calls.tools}

    def grammar(self) -> str:
        if self._calls.mode == "calls":
            return self._rules.grammar(self._only_calls())
        rules, header = self._rules, self._calls.before_text
        text = rules.free_text()
        if header:
            return rules.grammar(either([f"{rules.text(header)} {text}", *filter(None, [self._only_calls()])]))
        if not self._arguments:
            return rules.grammar(text)
        block = rules.rule(either(f"{rules.reaching(opener)} {self._block(rest)}" for opener, rest in self._openers()))
        bare = self._bare_call()
        if self._is_parallel:
            return rules.grammar(f"({bare} | {text} {block})* {text}")
        # A code fence or a list may still have to be closed.
        return rules.grammar(rf"{text} {block}? | {bare} /[\s\]}}`]{{1,8}}/?")

    def _only_calls(self) -> str:
        layout, rules = self._layout, self._rules
        if not self._arguments:
            return ""
        if layout.is_bare and layout.arguments == "json":
            # An answer's schema may start alike, and the lexer can follow both only if they have the same terminals.
            heads = {name: " ".join(map(literal, _JSON_LEXEME.findall(layout.head(name)))) for name in self._arguments}
            call = either(f"{head} {self._arguments[name]}" for name, head in heads.items())
            return f"{rules.text(layout.openers[0])}? {call} {rules.text(layout.after_arguments)}"
        # A model that writes the separator may still end there.
        ending = rules.text(layout.end) or (f"{rules.text(layout.separator)}?" if layout.separator.isspace() else "")
        more = self._more_calls(f"{{0,{_MAX_FORCED_CALLS - 1}}}")
        return f"{rules.text(layout.start + layout.before_name)} {self._named_call()} {more} {ending}"

    def _openers(self) -> list[tuple[str, str]]:
        """Each text that begins calls, with what follows it up to the first name."""
        layout, found = self._layout, []
        lead = layout.start + layout.before_name
        for opener in layout.openers:
            rest = lead.partition(opener)[2] if opener in lead else lead.removeprefix(layout.openers[0])
            # A word alone may be meant as text.
            found.append((opener + rest[0], rest[1:]) if opener[-1].isalnum() else (opener, rest))
        return found

    def _block(self, lead: str) -> str:
        return f"{self._rules.text(lead)} {self._named_call()} {self._rest_of_block()}"

    def _rest_of_block(self) -> str:
        """Calls with nothing around them all are a block each, since text may follow any of them."""
        return f"{self._more_calls('*')} {self._rules.text(self._layout.end)}" if self._layout.end else ""

    def _more_calls(self, repeat: str) -> str:
        lead = self._rules.text(self._layout.separator + self._layout.before_name)
        return f"({lead} {self._named_call()}){repeat}" if self._is_parallel else ""

    def _named_call(self) -> str:
        """A call from its name on."""
        layout, rules = self._layout, self._rules
        slots = {"$index": Terminal("/[0-9]{1,3}/"), "$id": Terminal(f"/[A-Za-z0-9]{{{layout.id_length}}}/")}
        after_name = [slots.get(part, part) for part in re.split(r"(\$index|\$id)", layout.before_arguments)]
        choices = (f"{rules.text(self._name(name), *after_name)} {rule}" for name, rule in self._arguments.items())
        return rules.rule(f"{either(choices)} {rules.text(layout.after_arguments)}")

    def _name(self, name: str) -> Terminal:
        return literal(json.dumps(name, ensure_ascii=False)[1:-1] if self._layout.before_name.endswith('"') else name)

    def _bare_call(self) -> str:
        """Parsers also read a call that has no opener, if no text leads up to it and it names a tool."""
        rules, layout, choices = self._rules, self._layout, []
        before_name = _BEFORE_BARE_NAME if len(self._arguments) <= _MAX_LOOSE_HEADS else literal('{"name": ')
        for name, arguments in self._arguments.items():
            head = rules.lazy(before_name, literal(json.dumps(name, ensure_ascii=False)), _AFTER_BARE_NAME)
            choices.append(f'{head} " "? {self._json(name)} "}}"')
            if layout.is_bare and layout.arguments != "json":
                head = rules.lazy(Terminal(f"/{_SPACE}/"), literal(layout.start + layout.head(name)))
                choices.append(f"{head} {arguments} {rules.text(layout.after_arguments)} {self._rest_of_block()}")
        return rules.rule(either(choices))

    def _json(self, name: str) -> str:
        return self._rules.rule(f"%json {json.dumps(self._schemas[name])}")

    def _arguments_of(self, name: str) -> str:
        if (notation := self._layout.arguments) == "json":
            return self._json(name)
        try:
            # This is tried apart, so that a failure leaves no rule behind and can be blamed on its tool.
            trial = Rules(self._calls.vocabulary)
            if (expression := Arguments(trial, notation, self._schemas[name]).expression()) is None:
                raise RequestError("no arguments match it", "grammar")
            translate("grammar", trial.grammar(expression))
        except RequestError as error:
            self._schemas[name] = _give_up(name, str(error), is_strict=self._calls.tools[name][1])
        return self._rules.rule(Arguments(self._rules, notation, self._schemas[name]).expression() or "")


def _fitted(name: str, parameters: Schema, is_strict: bool) -> Schema:
    # A function with no parameters has no use for any argument.
    schema = (parameters or {"properties": {}}) | {"type": "object"}
    try:
        fitted = fit_schema(schema | with_layout({}, lenient=not is_strict))
    except RequestError as error:
        return _give_up(name, str(error), is_strict=is_strict)
    return _give_up(name, explain(problem), is_strict=is_strict) if (problem := problem_of(fitted)) else fitted


def _give_up(name: str, problem: str, *, is_strict: bool) -> Schema:
    if is_strict:
        raise RequestError(f"in the strict schema of {name}, {problem}", "grammar")
    return _ANY_ARGUMENTS
