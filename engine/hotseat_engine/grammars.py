"""Turns a JSON schema, a regular expression, a list of choices or a GBNF or Lark grammar into llguidance's form.

    SamplingParams(grammar=translate("regex", "[0-9]{4}"))

An untrusted grammar can take any time and memory to compile. So a server does that in a process of its own.
"""

import re
from typing import Literal

from llguidance import LLMatcher, gbnf_to_lark, grammar_from

from hotseat_engine.api.errors import RequestError

Kind = Literal["json_schema", "regex", "choice", "grammar"]


def translate(kind: Kind, text: str) -> str:
    """A choice is a JSON list of strings, and a grammar is GBNF or Lark. Raises RequestError."""
    try:
        forms = _from_gbnf(text) if kind == "grammar" else [grammar_from(kind, text)]
    except Exception as error:  # The GBNF parser raises bare exceptions.
        raise RequestError(explain(str(error)), "grammar") from None
    for form in forms:
        if not (problem := LLMatcher.validate_grammar(form)):
            return form
    raise RequestError(explain(problem), "grammar")


def explain(problem: str) -> str:
    """The start of llguidance's error message, without the part that quotes the grammar."""
    return " ".join(problem.replace("<non-verbose/>", "").split("\n\n")[0].split())[:300].rstrip(".")


def _from_gbnf(text: str) -> list[str]:
    """Translations of a GBNF or Lark grammar to try, best first."""
    if gbnf_to_lark.is_lark_syntax(text):
        return [LLMatcher.grammar_from_lark(text)]
    lark = gbnf_to_lark.gbnf_to_lark(text)
    # Lark's lexer is greedy, so in `word "ing"` the word would swallow the suffix. That cannot happen within a single
    # terminal, and a grammar with no recursion can be written as one.
    as_one_terminal = re.sub(r"(?m)^start:", "start: START\nSTART:", lark, count=1)
    return [LLMatcher.grammar_from_lark(each) for each in (as_one_terminal, lark)]
