"""How each model family marks its tool calls. A new format is one more row."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    signature: str
    """Text by which this format's chat templates are recognized."""
    opener: str
    closer: str = ""
    may_be_bare: bool = False
    """An answer that starts with a call's JSON needs no opener."""
    id_length: int | None = None
    """The template accepts only call ids of this length."""
    one_call_per_message: bool = False
    """The template refuses a message with several calls."""

    def write(self, call: str) -> str:
        """The JSON of a call, as the model would write it."""
        if self.may_be_bare:
            return call
        return f"{self.opener}\n{call}\n{self.closer}" if self.closer else f"{self.opener}[{call}]"

    def new_id(self) -> str:
        return secrets.token_hex(12)[: self.id_length] if self.id_length else f"call_{secrets.token_hex(12)}"


TOOL_CALL_FORMATS: Mapping[str, ToolCallFormat] = {
    "hermes": ToolCallFormat(signature="<tool_call>", opener="<tool_call>", closer="</tool_call>"),
    "mistral": ToolCallFormat(signature="[TOOL_CALLS]", opener="[TOOL_CALLS]", id_length=9),
    "llama3_json": ToolCallFormat(
        signature="<|start_header_id|>", opener="<|python_tag|>", may_be_bare=True, one_call_per_message=True
    ),
}
"""By the values of the tool_call_parser setting. Detection takes the first row that matches."""

FORCED_CALL_FORMAT = TOOL_CALL_FORMATS["llama3_json"]
"""A grammar makes every model write a forced call as bare JSON, which this format reads."""


def detect_tool_call_format(template: str, setting: str) -> ToolCallFormat:
    if setting != "auto":
        return TOOL_CALL_FORMATS[setting]
    matches = (row for row in TOOL_CALL_FORMATS.values() if row.signature in template)
    return next(matches, TOOL_CALL_FORMATS["hermes"])


def split_before(text: str, marker: str) -> tuple[str, str]:
    """Cuts the text where the marker begins or may be beginning, and before any white space that leads up to that."""
    if (cut := text.find(marker)) < 0:
        starts = range(max(len(text) - len(marker) + 1, 0), len(text) + 1)
        cut = next(start for start in starts if marker.startswith(text[start:]))
    cut = len(text[:cut].rstrip())
    return text[:cut], text[cut:]
