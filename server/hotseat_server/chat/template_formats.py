"""Picks a model's formats from the samples that its template has rendered, and tells the owner what was picked."""

from dataclasses import dataclass
from typing import Self

from hotseat_engine.tokenization.tokenizer import TokenizerData
from hotseat_engine.tokenization.traits import TemplateTraits
from hotseat_server.chat.answers.detection import detect_call_format, detect_reasoning_format, hinted_call_format
from hotseat_server.chat.answers.formats import call_format_for, reasoning_format_for
from hotseat_server.chat.answers.layout import CallFormat, ReasoningFormat
from hotseat_spec.settings import ServerSettings


@dataclass(frozen=True, kw_only=True)
class TemplateFormats:
    traits: TemplateTraits
    detected: CallFormat | None
    """The format of the template's own calls. For a template that writes none, it is the one that its prompt names."""
    calls: CallFormat
    """The format in which answers are read, which a setting may choose."""
    reasoning: ReasoningFormat | None

    @classmethod
    def of(cls, traits: TemplateTraits, settings: ServerSettings) -> Self:
        if traits.calls:
            detected = detect_call_format(traits.tools_sample, traits.call_sample)
        else:
            detected = hinted_call_format(traits.tools_sample)
        reasoning = detect_reasoning_format(traits.tools_sample + traits.reasoning_sample)
        return cls(
            traits=traits,
            detected=detected,
            calls=call_format_for(settings.tool_call_parser, detected),
            reasoning=reasoning_format_for(settings.reasoning_parser, reasoning),
        )

    @property
    def template_writes_calls(self) -> bool:
        """Where the server tells the model how to call, earlier calls must be in that form too."""
        return self.traits.calls and (self.traits.tools or self.calls == self.detected)

    def describe(self) -> str:
        shown = {"tools": self.traits.tools, "earlier calls": self.template_writes_calls}
        summary = f"Calls are read as {self.calls.name}."
        if missing := [part for part, is_shown in shown.items() if not is_shown]:
            return (
                f"{summary} The server writes {' and '.join(missing)} into the messages, since the template does not."
            )
        return summary

    def warning(self) -> str | None:
        if not self.template_writes_calls or self.calls == self.detected:
            return None
        if self.detected:
            problem = f"The chat template writes tool calls as {self.detected.name}"
            advice = "Unset server.toolCallParser."
        else:
            problem = "The chat template writes tool calls in a form that no parser reads"
            advice = "Set model.chatTemplate to a template in a supported form."
        return f"{problem}. Answers are read as {self.calls.name}, so calls may come back as text. {advice}"


def formats_for_tools(data: TokenizerData, settings: ServerSettings) -> TemplateFormats | None:
    """Those of a prepared model's chats with tools, or None if it has no template that works. It renders nothing."""
    traits = data.traits.get(data.template_for(has_tools=True) or "")
    return TemplateFormats.of(traits, settings) if traits and not data.template_fault else None
