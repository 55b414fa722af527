"""How each model family writes its tool calls and its reasoning. A new format is one more row."""

# DeepSeek's markers have full-width bars.
# ruff: noqa: RUF001

from collections.abc import Mapping
from dataclasses import replace

from hotseat_server.chat.answers.layout import GEMMA_QUOTE, CallFormat, ParameterTags, ReasoningFormat

HERMES = CallFormat(
    name="hermes",
    openers=("<tool_call>",),
    before_name='<tool_call>\n{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n",
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA3_JSON = CallFormat(
    name="llama3_json",
    openers=("<|python_tag|>",),
    is_bare=True,
    before_name='{"name": "',
    before_arguments='", "parameters": ',
    after_arguments="}",
    separator="; ",
    markers=("<|python_tag|>",),
    stop_markers=("<|eom_id|>",),
    one_call_per_message=True,
)
PYTHONIC = CallFormat(
    name="pythonic",
    openers=("<|python_start|>",),
    is_bare=True,
    start="[",
    before_arguments="(",
    arguments="python",
    after_arguments=")",
    separator=", ",
    end="]",
    markers=("<|python_start|>", "<|python_end|>"),
    stop_markers=("<|eom|>",),
)
GRANITE = CallFormat(
    name="granite",
    openers=("<|tool_call|>", "<tool_call>"),
    start="<|tool_call|>[",
    before_name='{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}",
    separator=", ",
    end="]",
    markers=("<|tool_call|>", "<tool_call>", "</tool_call>"),
    hint="<|tool_call|>",
)
PHI4_MINI = replace(
    GRANITE,
    name="phi4_mini_json",
    openers=("<|tool_call|>", "functools"),
    end="]<|/tool_call|>",
    markers=("<|tool_call|>", "<|/tool_call|>"),
    hint="<|/tool|>",
)
MISTRAL_ARRAY = replace(
    GRANITE,
    name="mistral",
    openers=("[TOOL_CALLS]",),
    start="[TOOL_CALLS][",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    id_length=9,
    hint="[AVAILABLE_TOOLS]",
)
MISTRAL_ARGS = CallFormat(
    name="mistral",
    openers=MISTRAL_ARRAY.openers,
    before_name="[TOOL_CALLS]",
    before_arguments="[ARGS]",
    markers=MISTRAL_ARRAY.markers,
    id_length=9,
)
MISTRAL_CALL_ID = replace(MISTRAL_ARGS, before_arguments="[CALL_ID]$id[ARGS]")
QWEN3_CODER = CallFormat(
    name="qwen3_coder",
    # Qwen3-Coder often leaves out the outer tag.
    openers=("<tool_call>", "<function="),
    before_name="<tool_call>\n<function=",
    before_arguments=">\n",
    arguments=ParameterTags(before_key="<parameter=", before_value=">\n", after_value="\n</parameter>\n"),
    after_arguments="</function>\n</tool_call>",
    separator="\n",
    markers=HERMES.markers,
)
GLM47 = CallFormat(
    name="glm45",
    openers=("<tool_call>",),
    before_name="<tool_call>",
    arguments=ParameterTags(before_key="<arg_key>", before_value="</arg_key><arg_value>", after_value="</arg_value>"),
    after_arguments="</tool_call>",
    markers=(*HERMES.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    stop_markers=("<|observation|>",),
)
GLM45 = replace(
    GLM47,
    before_arguments="\n",
    arguments=ParameterTags(
        before_key="<arg_key>", before_value="</arg_key>\n<arg_value>", after_value="</arg_value>\n"
    ),
    separator="\n",
)
MINIMAX_M2 = CallFormat(
    name="minimax_m2",
    openers=("<minimax:tool_call>",),
    start="<minimax:tool_call>\n",
    before_name='<invoke name="',
    before_arguments='">\n',
    arguments=ParameterTags(before_key='<parameter name="', before_value='">', after_value="</parameter>\n"),
    after_arguments="</invoke>\n",
    end="</minimax:tool_call>",
    markers=("<minimax:tool_call>", "</minimax:tool_call>"),
)
GEMMA4 = CallFormat(
    name="gemma4",
    openers=("<|tool_call>",),
    before_name="<|tool_call>call:",
    arguments="gemma",
    after_arguments="<tool_call|>",
    markers=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    stop_markers=("<|tool_response>",),
)
KIMI_K2 = CallFormat(
    name="kimi_k2",
    openers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
    start="<|tool_calls_section_begin|>",
    before_name="<|tool_call_begin|>functions.",
    before_arguments=":$index<|tool_call_argument_begin|>",
    after_arguments="<|tool_call_end|>",
    end="<|tool_calls_section_end|>",
    markers=(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    id_layout="functions.$name:$index",
)
DEEPSEEK_V31 = CallFormat(
    name="deepseek_v31",
    openers=("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
    start="<｜tool▁calls▁begin｜>",
    before_name="<｜tool▁call▁begin｜>",
    before_arguments="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    end="<｜tool▁calls▁end｜>",
    markers=(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseek_v3",
    before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    before_arguments="\n```json\n",
    after_arguments="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
HARMONY = CallFormat(
    name="openai",
    openers=("<|channel|>commentary to=",),
    before_name="<|channel|>commentary to=functions.",
    before_arguments=" <|constrain|>json<|message|>",
    markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    stop_markers=("<|call|>",),
    separator="<|end|><|start|>assistant",
    one_call_per_message=True,
)

CALL_FORMATS = (
    HERMES,
    QWEN3_CODER,
    GLM47,
    GLM45,
    MISTRAL_ARRAY,
    MISTRAL_ARGS,
    MISTRAL_CALL_ID,
    GEMMA4,
    HARMONY,
    KIMI_K2,
    DEEPSEEK_V31,
    DEEPSEEK_V3,
    MINIMAX_M2,
    GRANITE,
    PHI4_MINI,
    LLAMA3_JSON,
    PYTHONIC,
)
"""Rows of one name are versions of a format, and each of them reads what the others write."""

THINK = ReasoningFormat(name="deepseek_r1", opener="<think>", closer="</think>", markers=("<think>", "</think>"))
MISTRAL_THINK = ReasoningFormat(name="mistral", opener="[THINK]", closer="[/THINK]", markers=("[THINK]", "[/THINK]"))
GEMMA4_THOUGHT = ReasoningFormat(
    name="gemma4", opener="<|channel>thought", closer="<channel|>", markers=("<|channel>", "<channel|>")
)
HARMONY_ANALYSIS = ReasoningFormat(
    name="openai_gptoss",
    opener="<|channel|>analysis<|message|>",
    closer="<|end|><|start|>assistant",
    before_text="<|channel|>final<|message|>",
    markers=HARMONY.markers,
)
REASONING_FORMATS = (HARMONY_ANALYSIS, GEMMA4_THOUGHT, MISTRAL_THINK, THINK)

_CALL_ALIASES: Mapping[str, str] = {
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
    "qwen3_xml": "qwen3_coder",
    "glm47": "glm45",
    "granite4": "hermes",
}
"""vLLM's other names for the formats."""


def call_format_for(setting: str, detected: CallFormat | None) -> CallFormat:
    """The format that the tool_call_parser setting means, for a template in which `detected` was found."""
    name = _CALL_ALIASES.get(setting, setting)
    if name == "auto" or (detected and detected.name == name):
        return detected or HERMES
    return next(row for row in CALL_FORMATS if row.name == name)


def reasoning_format_for(setting: str, detected: ReasoningFormat) -> ReasoningFormat | None:
    """The format that the reasoning_parser setting means. vLLM has many names for <think>."""
    if setting in ("auto", "none"):
        return detected if setting == "auto" else None
    return next((row for row in REASONING_FORMATS if row.name == setting), THINK)
