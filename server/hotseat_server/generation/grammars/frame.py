"""Joins compiled grammars into one, which lets the model think first. No client's text is read here, so it is quick."""

import json
from typing import Any

from hotseat_server.chat.answers.layout import ReasoningFormat
from hotseat_server.generation.grammars.rules import Rules, Vocabulary, either

_NEWLINES = r"/\n{1,2}/"


def frame(
    vocabulary: Vocabulary,
    *,
    answer: str | None,
    calls: str | None,
    thought: ReasoningFormat | None,
    is_open: bool,
    before_text: str,
    stop_tokens: list[int],
) -> str:
    """Allows the `thought`, which the prompt has begun if it `is_open`, and then the answer or the calls."""
    rules = Rules(vocabulary)
    parts = {name: grammar for name, grammar in (("answer", answer), ("calls", calls)) if grammar}
    start = either(f"{rules.text(before_text if name == 'answer' else '')} @{name}" for name in parts)
    if thought:
        # A header follows the thought at once.
        rest = f"{rules.free_text()} {rules.reaching(thought.closer)} {'' if before_text else _NEWLINES + '?'}"
        start = f"{rest} {start}" if is_open else f"({_opening(rules, thought.opener)} {rest})? {start}"
    if stop_tokens:
        start += f" <[{','.join(map(str, stop_tokens))}]>?"
    named = [_definition(grammar) | {"name": name} for name, grammar in parts.items()]
    return json.dumps({"grammars": [{"lark_grammar": rules.grammar(start)}, *named]})


def _opening(rules: Rules, opener: str) -> str:
    """Where it is plain text, it must win over the free text that could hold it too."""
    pieces = rules.split(opener)
    return rules.text(opener) if any(map(rules.is_token, pieces)) else rules.lazy(opener)


def _definition(grammar: str) -> dict[str, Any]:
    """`translate` gives Lark as it is, and anything else as a list of one grammar."""
    return dict(json.loads(grammar)["grammars"][0]) if grammar.lstrip().startswith("{") else {"lark_grammar": grammar}
