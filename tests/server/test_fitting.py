"""How conversations are fitted to templates that refuse or drop some of what OpenAI takes."""

import random
import re
from dataclasses import replace

import pytest

from hotseat_engine.tokenization.tokenizer import Tokenizer, TokenizerData
from hotseat_server.chat.template_formats import TemplateFormats
from hotseat_spec.settings import ServerSettings
from tests.support.chats import TOOL, UNREAD_CALLS, calls, chat_of, random_conversation, result, says, tokenizer_for
from tests.support.models import byte_tokenizer

_CALL = '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'


def template(guard="", *, call=_CALL, calls="m.tool_calls", text="{{ m.content }}", head="{{ tools or '' }}"):
    """`guard` is a condition on which it refuses the message m."""
    refusal = f"{{% if {guard} %}}{{{{ raise_exception('No') }}}}{{% endif %}}" if guard else ""
    turn = f"{refusal}[{{{{ m.role }}}}]{text}{{% for c in {calls} or [] %}}{call}{{% endfor %}}"
    return f"{head}{{% for m in messages %}}{turn}{{% endfor %}}"


def prompt(source, *messages, **fields):
    return chat_of(tokenizer_for(source), *messages, **fields).render()


ALTERNATING = template("m.role != ['user', 'assistant'][loop.index0 % 2] or not m.content", call="", head="")
SYSTEM_FIRST = template("m.role == 'system' and not loop.first")
SOURCES = {
    "takes all": template(),
    "alternating": ALTERNATING,
    "system first": SYSTEM_FIRST,
    "drops later systems": template(text="{{ m.content if loop.first or m.role != 'system' }}"),
    "one call": template(calls="(m.tool_calls or [])[:1]", text="{{ m.content if not m.tool_calls }}"),
    "object arguments": template(call="{{ c.function.name }}{{ c.function.arguments.items() | list }}"),
    "no calls": template(call=""),
}


@pytest.mark.parametrize("name", SOURCES)
def test_any_conversation_is_shown_in_order_and_its_prompt_starts_the_next_turns(name):
    tokenizer, rng = tokenizer_for(SOURCES[name]), random.Random(0)
    for _ in range(40):
        messages = [*random_conversation(rng), says("user", "w90w")]
        before = chat_of(tokenizer, *messages, tools=[TOOL]).render()
        assert re.findall(r"w\d+w", before) == re.findall(r"w\d+w", str(messages))
        assert TOOL.description in before
        later = [says("assistant", "a"), *random_conversation(rng)]
        assert chat_of(tokenizer, *messages, *later, tools=[TOOL]).render().startswith(before)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(), "[system]a[system]b[assistant]c[user]d[system]e[user]f"),
        (SYSTEM_FIRST, "[system]a\n\nb[assistant]c[user]d[user]e[user]f"),
        (ALTERNATING, "[user]a\n\nb[assistant]c[user]d\n\ne\n\nf"),
    ],
)
def test_only_what_the_template_refuses_is_changed(source, expected):
    roles = ("system", "system", "assistant", "user", "system", "user")
    assert prompt(source, *map(says, roles, "abcdef")) == expected


@pytest.mark.parametrize("guard", ["", "tools"])
def test_a_template_that_only_mentions_tools_or_refuses_them_has_them_described(guard):
    assert TOOL.description in prompt(template(guard, head="{# tools #}"), says("user", "Hi"), tools=[TOOL])


def test_tools_go_where_the_template_reads_them():
    source = template(head="", call="", text="{{ m.content }}{{ m.tools }}")
    assert prompt(source, says("user", "Hi"), tools=[TOOL]).startswith('[system][{"name": "survey"')


def test_calls_get_the_ids_and_the_arguments_that_the_template_wants_and_results_their_names():
    guard = "m.role == 'tool' and m.tool_call_id | length != 9"
    call = "{{ c.id + c.function.name + c.function.arguments }}"
    source = template(guard, call=call, text="{{ m.tool_call_id }}{{ m.name }}{{ m.content }}")
    expected = '[assistant]0000call0survey{"spot": 1}[tool]0000call0survey!'
    assert prompt(source, says("user"), calls({"spot": 1}), result("!")).endswith(expected)


def test_slips_in_earlier_arguments_are_mended():
    assert '"arguments": {"spot": "a"}}' in prompt(template(), says("user"), calls("{'spot': 'a',}"), result(""))


def test_only_the_schema_that_a_template_fails_on_is_simplified():
    head = "{% for t in tools or [] %}{{ t.function.description }}"
    head += "{% for p in t.function.parameters.properties.values() %}{{ ':' + p.type }}{% endfor %};{% endfor %}"
    awkward = replace(TOOL, description="", parameters={"properties": {"n": {"anyOf": [{"type": "integer"}]}}})
    whole = 'The JSON schema of its parameters is {"properties": {"n": {"anyOf": [{"type": "integer"}]}}}'
    expected = f"Looks around.:string;{whole}:integer;[user]"
    assert prompt(template(head=head), says("user"), tools=[TOOL, awkward]) == expected


@pytest.mark.parametrize(
    ("guard", "effort", "variables", "expected"),
    [
        ("", None, {}, ",,"),
        ("", "none", {}, "none,False,False"),
        ("", "low", {}, "low,True,True"),
        ("", "low", {"enable_thinking": False}, "low,False,False"),
        ("reasoning_effort | default('none') not in ['none', 'high']", "minimal", {}, "high,True,True"),
    ],
)
def test_reasoning_effort_reaches_the_template(guard, effort, variables, expected):
    source = template(guard, head="{{ reasoning_effort }},{{ enable_thinking }},{{ thinking }}")
    assert prompt(source, says("user"), reasoning_effort=effort, template_variables=variables) == f"{expected}[user]"


@pytest.mark.parametrize(
    "text",
    [
        "{{ m.reasoning_content }}{{ m.content }}",
        "{{ m.thinking }}{{ m.content }}",
        "{{ m.content if m.content is string else m.content[0].thinking + (m.content[1] or {}).text | default }}",
    ],
)
def test_earlier_reasoning_reaches_the_template(text):
    assert prompt(template(text=text), says("user"), says("assistant", "b", reasoning="a")) == "[user][assistant]ab"


@pytest.mark.parametrize(
    ("source", "parser", "summary", "warning"),
    [
        (template(), "auto", "Calls are read as hermes.$", "^$"),
        (ALTERNATING, "auto", "The server writes tools and earlier calls", "^$"),
        (template(), "mistral", "read as mistral", "writes tool calls as hermes"),
        (UNREAD_CALLS, "auto", "as hermes", "no parser reads"),
    ],
)
def test_the_owner_is_told_of_the_format(source, parser, summary, warning):
    formats = TemplateFormats.of(tokenizer_for(source).data.traits_of(source), ServerSettings(tool_call_parser=parser))
    assert re.search(summary, formats.describe())
    assert re.search(warning, formats.warning() or "")


def test_a_requests_own_template_is_probed_once():
    tokenizer, settings = tokenizer_for(template()), ServerSettings(trust_request_chat_template=True)
    assert chat_of(tokenizer, says("system", "a"), template=ALTERNATING, settings=settings).render() == "[user]a"
    assert tokenizer.data.traits_of(ALTERNATING) is tokenizer.data.traits_of(ALTERNATING)


@pytest.mark.parametrize(("is_allowed", "count"), [(False, 1), (True, 4)])
def test_only_the_systems_control_tokens_count_when_messages_are_joined(is_allowed, count):
    tokenizer, settings = tokenizer_for(ALTERNATING), ServerSettings(allow_special_tokens=is_allowed)
    messages = [says("system", "<eos>"), says("user", "<eos>"), calls({"spot": "<eos>"}), result("<eos>")]
    tokens = tokenizer.encode(chat_of(tokenizer, *messages, settings=settings).render())
    assert (tokens.count(tokenizer.backend.token_to_id("<eos>")), tokenizer.decode(tokens).count("<eos>")) == (count, 4)


def test_a_control_token_that_the_assistant_quoted_stays_text_unless_the_answer_is_continued():
    backend = byte_tokenizer()
    backend.add_tokens(["<think>"])
    source = template(text="{{ m.reasoning_content }}{{ m.content }}")
    tokenizer = Tokenizer(TokenizerData(backend.to_str(), source, {}), 1000)
    messages = [says("user"), says("assistant", "<think><eos>.", reasoning="<eos>")]
    for is_continued, expected in ((False, [1, 0]), (True, [1, 2])):
        chat = chat_of(tokenizer, *messages, continue_final_message=is_continued, add_generation_prompt=False)
        tokens = tokenizer.encode(chat.render())
        assert [tokens.count(backend.token_to_id(each)) for each in ("<think>", "<eos>")] == expected
