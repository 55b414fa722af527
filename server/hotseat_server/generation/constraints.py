"""Applies a chat's tools, guide and stop strings to a model's formats, so that they hold only after its thought."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from weakref import WeakKeyDictionary

from msgspec import structs

from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.chat.answers.formats import HARMONY, HARMONY_ANALYSIS
from hotseat_server.chat.answers.layout import PROMPT_END_TOKENS, ReasoningFormat
from hotseat_server.chat.messages import Conversation
from hotseat_server.chat.template import TemplatedChat
from hotseat_server.generation import limits, sampling
from hotseat_server.generation.grammars.calls import Calls
from hotseat_server.generation.grammars.frame import frame
from hotseat_server.generation.grammars.rules import Vocabulary
from hotseat_server.generation.guides import Guide
from hotseat_server.generation.prompts import Prompt
from hotseat_server.generation.request import GenerationRequest
from hotseat_server.hosting.loaded_model import LoadedModel

_special_tokens: WeakKeyDictionary[Tokenizer, dict[str, int]] = WeakKeyDictionary()


def answer_guide(request: GenerationRequest) -> Guide | None:
    """A forced call leaves no answer for a guide to shape."""
    first = request.inputs[0]
    return None if isinstance(first, Conversation) and first.forced_tools() else request.guide


def constrains_calls(request: GenerationRequest) -> bool:
    """Whether the request needs a `calls_guide`. Raises RequestError for a choice of tools that cannot be met."""
    chat = request.inputs[0]
    if not isinstance(chat, Conversation) or chat.tool_choice == "none":
        return False
    tools = chat.callable_tools()
    if request.guide or chat.tool_choice == "required":
        return bool(tools)
    return len(tools) < len(chat.tools) or any(tool.strict for tool in tools)


def calls_guide(request: GenerationRequest, model: LoadedModel) -> Guide:
    """This may probe the request's own template, and so belongs on a template's thread."""
    conversation = request.inputs[0]
    assert isinstance(conversation, Conversation)
    chat = TemplatedChat(conversation, model.tokenizer, model.settings)
    tools = {tool.name: (dict(tool.parameters), tool.strict) for tool in conversation.callable_tools()}
    has_text = conversation.tool_choice == "auto" and request.guide is None
    calls = Calls(
        layout=chat.call_format,
        vocabulary=_vocabulary(chat, model),
        tools={},
        mode="calls_or_text" if has_text else "calls",
        is_parallel=conversation.parallel_tool_calls,
        before_text=_before_text(chat),
    )
    # `asdict` would copy every schema.
    return Guide("calls", json.dumps(asdict(calls) | {"tools": tools}, ensure_ascii=False), "tools")


def constrain(request: GenerationRequest, model: LoadedModel, prompt: Prompt, calls: str | None) -> Prompt:
    """`calls` is the compiled `calls_guide`. The prompt comes with the grammar of the answer alone, if there is one."""
    chat, params = prompt.chat, prompt.params
    if chat is None:
        return prompt
    if handovers := sampling.handover_tokens(chat, model):
        params = structs.replace(params, stop_token_ids=[*params.stop_token_ids, *handovers])
    if not (calls or params.grammar or params.stop):
        return replace(prompt, params=params)
    thought, before_text = _reasoning_format(chat), _before_text(chat)
    state = thought.state_after(model.tokenizer.decode(prompt.tokens[-PROMPT_END_TOKENS:])) if thought else "closed"
    if state == "closed" or (state == "undecided" and chat.conversation.continue_final_message):
        thought = None
    if thought and params.stop:
        opener = "" if state == "open" or before_text else thought.opener
        params = structs.replace(params, thought_opener=opener, thought_closer=before_text or thought.closer)

    has_free_text = request.guide is None and chat.conversation.tool_choice == "auto"
    if thought and state == "undecided" and not has_free_text and not _is_known_to_think(chat, model, thought):
        thought = None
    if calls or (params.grammar and (thought or before_text)):
        grammar = frame(
            _vocabulary(chat, model),
            answer=params.grammar,
            calls=calls,
            thought=thought,
            is_open=state == "open",
            before_text=before_text,
            stop_tokens=handovers,
        )
        params = structs.replace(params, grammar=grammar)
        limits.check_choices(request, params)
        limits.check_volume(request, [prompt.tokens], params)
    return replace(prompt, params=params)


def _reasoning_format(chat: TemplatedChat) -> ReasoningFormat | None:
    """Harmony's messages have their channels, whether or not the reasoning is parsed."""
    return HARMONY_ANALYSIS if chat.call_format is HARMONY else chat.reasoning_format


def _before_text(chat: TemplatedChat) -> str:
    thought = _reasoning_format(chat)
    return thought.before_text if thought and not chat.conversation.continue_final_message else ""


def _is_known_to_think(chat: TemplatedChat, model: LoadedModel, thought: ReasoningFormat) -> bool:
    """Any other model could stumble into the opener when it dislikes what the grammar allows, and never come out."""
    has_token = model.tokenizer.backend.token_to_id(thought.markers[0]) is not None
    is_named = model.settings.reasoning_parser not in ("auto", "none")
    return has_token or is_named or thought.opener in chat.template or thought.closer in chat.template


def _vocabulary(chat: TemplatedChat, model: LoadedModel) -> Vocabulary:
    prepared, thought = model.engine.prepared, _reasoning_format(chat)
    if (special := _special_tokens.get(model.tokenizer)) is None:
        # llguidance also counts an added token as special if it looks like a tag.
        special = _special_tokens[model.tokenizer] = {
            token.content: number
            for number, token in sorted(model.tokenizer.backend.get_added_tokens_decoder().items())
            if number < prepared.config.vocab_size and (token.special or token.content[0] + token.content[-1] == "<>")
        }
    names = (*chat.call_format.markers, *(thought.markers if thought else ()))
    markers = {name: special[name] for name in names if name in special}
    reserved = {*markers.values(), *prepared.eos_tokens, *sampling.handover_tokens(chat, model)}
    return Vocabulary(markers, _ranges(number for number in special.values() if number not in reserved))


def _ranges(numbers: Iterable[int]) -> str:
    runs = (list(run) for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0][1]}-{run[-1][1]}" for run in runs)
