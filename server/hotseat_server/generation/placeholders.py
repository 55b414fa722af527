"""Writes a model's own turn markers into a story, in place of KoboldAI's placeholders such as {{[INPUT]}}."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotseat_engine.api.errors import RequestError
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.generation.request import GenerationRequest, StoryInput

_PLACEHOLDER = re.compile(r"\{\{\[(SYSTEM|INPUT|OUTPUT)(_END)?\]\}\}")
_SAMPLE = "HOTSEATSAMPLE"
_PARAGRAPH = "\n\n"


class InstructStory(StoryInput):
    """A story whose placeholders are to be replaced."""


@dataclass(frozen=True, kw_only=True)
class _Markers:
    """What a template writes between messages. A marker ends the message before it, and starts the next."""

    first_user: str
    user: str
    assistant: str
    answer: str
    """It starts the message that the model is to write."""
    first_system: str
    user_after_system: str


# As in KoboldCpp, a model with no template gets Alpaca's markers.
_INSTRUCTION, _RESPONSE = "\n### Instruction:\n", "\n### Response:\n"
_ALPACA = _Markers(
    first_user=_INSTRUCTION,
    user=_INSTRUCTION,
    assistant=_RESPONSE,
    answer=_RESPONSE,
    first_system="",
    user_after_system=_INSTRUCTION,
)


def expand_placeholders(request: GenerationRequest, tokenizer: Tokenizer) -> GenerationRequest:
    """Replaces them in an InstructStory and in its stop strings. Any other request is returned as it is."""
    story, stops = request.inputs[0], request.sampling.get("stop", ())
    if not isinstance(story, InstructStory) or not any(map(_PLACEHOLDER.search, (story.memory, story.text, *stops))):
        return request
    markers = _find_markers(tokenizer)
    by_stop = {"{{[INPUT]}}": markers.user.strip(), "{{[OUTPUT]}}": markers.assistant.strip()}
    stops = [by_stop.get(stop, "") if _PLACEHOLDER.fullmatch(stop) else stop for stop in stops]
    sampling = {**request.sampling, "stop": list(filter(None, stops))}
    return replace(request, inputs=[_expand(story, markers)], sampling=sampling)


def _find_markers(tokenizer: Tokenizer) -> _Markers:
    def around(*roles: str) -> list[str]:
        """The text around the messages, or nothing if the template does not show them all."""
        with contextlib.suppress(RequestError):
            text = tokenizer.render([{"role": role, "content": _SAMPLE} for role in roles], add_generation_prompt=True)
            # A story gets its BOS when it is tokenized.
            bos = tokenizer.data.special_tokens.get("bos_token", "") if tokenizer.start_tokens else ""
            if len(parts := text.removeprefix(bos).split(_SAMPLE)) == len(roles) + 1:
                return parts
        return []

    if not (chat := around("user", "assistant", "user")):
        return _ALPACA
    system = around("system", "user") or [chat[0], _PARAGRAPH]
    return _Markers(
        first_user=chat[0],
        assistant=chat[1],
        user=chat[2],
        answer=chat[3],
        first_system=system[0],
        user_after_system=system[1],
    )


def _expand(story: StoryInput, markers: _Markers) -> StoryInput:
    found = [list(_PLACEHOLDER.finditer(text)) for text in (story.memory, story.text)]
    # The next marker ends a message, so the placeholders for ends stand for nothing.
    roles = [match[1] for matches in found for match in matches if not match[2]]
    if not roles:
        return StoryInput(memory=_PLACEHOLDER.sub("", story.memory), text=_PLACEHOLDER.sub("", story.text))
    # Text before the first placeholder, such as a plain memory, is the system message.
    has_preface = bool(_PLACEHOLDER.split(story.memory + story.text, maxsplit=1)[0].strip())
    written = _markers_for(["SYSTEM", *roles] if has_preface else roles, markers)
    start = next(written) if has_preface else ""
    memory, text = (
        _PLACEHOLDER.sub(lambda match: "" if match[2] else next(written), each) for each in (story.memory, story.text)
    )
    return StoryInput(memory=start + memory, text=text)


def _markers_for(roles: list[str], markers: _Markers) -> Iterator[str]:
    before = ""
    for number, given in enumerate(roles, 1):
        # Few templates have a marker for a system message that is not the first.
        role = "INPUT" if given == "SYSTEM" and before not in ("", "SYSTEM") else given
        to_user = {"": markers.first_user, "SYSTEM": markers.user_after_system, "OUTPUT": markers.user}.get(before, "")
        if role == before:
            yield _PARAGRAPH
        elif role == "OUTPUT":
            yield to_user + (markers.answer if number == len(roles) else markers.assistant)
        else:
            yield markers.first_system if role == "SYSTEM" else to_user
        before = role
