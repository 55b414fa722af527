"""Turns a JSON schema, a regular expression, a list of choices or a GBNF or Lark grammar into llguidance's form.

    SamplingParams(grammar=translate("regex", "[0-9]{4}"))

An untrusted grammar can take any time and memory to compile. So a server runs this file as a program, which
reads [kind, text] as JSON and writes [grammar, error].
"""

import json
import re
import resource
import sys
from typing import Literal

from llguidance import LLMatcher, gbnf_to_lark, grammar_from

from hotseat_engine.api.errors import RequestError
from hotseat_engine.lifetime import resume_when_orphaned

Kind = Literal["json_schema", "regex", "choice", "grammar"]

_MEMORY_BYTES = 1 << 30
# This is at most half of an engine thread's stack on Linux, so a grammar that would overflow that one fails here.
_STACK_BYTES = 1 << 20
# The server ends this program much sooner, unless the server has been killed.
_CPU_SECONDS = 60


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


def main() -> None:
    resume_when_orphaned()
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, _STACK_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        json.dump([translate(*json.load(sys.stdin)), None], sys.stdout)
    except RequestError as error:
        json.dump([None, str(error)], sys.stdout)


if __name__ == "__main__":
    main()
