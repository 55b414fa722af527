"""Trying a chat template on sample conversations."""

import resource
import signal

import pytest
from msgspec.structs import replace

from hotseat_engine import LLM, ModelError
from hotseat_engine.loading import chat_template
from hotseat_spec.settings import ModelSettings
from tests.support.models import TEMPLATE, prepared

FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def tried(tiny):
    ready = prepared(tiny)

    def tried(template, setting=None):
        given = replace(ready, tokenizer=replace(ready.tokenizer, chat_template=template))
        return chat_template.with_template_tried(given, ModelSettings(source="org/a", chat_template=setting)).tokenizer

    return tried


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        "{{ messages[-1].content | upper }}",
        "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + TEMPLATE,
        "{{ raise_exception('Needs a system role') if messages[0].role != 'system' }}" + TEMPLATE,
        "{{ tools[0].function.name }}" + TEMPLATE,
        "{{ raise_exception('Needs an answer to judge') if messages[-1].role != 'assistant' }}" + TEMPLATE,
        "{{ 'Be helpful. ' * 99 if messages[0].role != 'system' }}" + TEMPLATE,
    ],
)
def test_a_template_that_takes_some_conversation_is_fine(tried, template):
    assert tried(template).template_fault is None


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ("a\n{{ messages[0].contnet.strip() }}", "line 2: 'dict object' has no attribute 'contnet'"),
        ("{% for m in messages %}{{ m.role }}{{ m.contnet }}{% endfor %}", "leaves the user's words out"),
        ("{{ raise_exception('Never') }}", "can render no conversation: line 1: Never"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "maximum recursion depth"),
        ("{{ 'a' * 256 }}" + TEMPLATE, "context length is 256 tokens"),
    ],
)
def test_a_fault_names_its_cause_and_where_the_template_came_from(tried, template, fault):
    assert fault in tried(template).template_fault
    assert tried(template).template_fault.startswith("The chat template from org/a ")
    assert tried(template, setting="chat.jinja").template_fault.startswith("The chat template from model.chatTemplate ")


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        (FOR_EVER, "0.2 s"),
        ("{% if tools %}" + FOR_EVER + "{% endif %}" + TEMPLATE, "0.2 s"),
        ("{% if messages[-1].role == 'tool' %}" + FOR_EVER + "{% endif %}" + TEMPLATE, "0.2 s"),
        ("{{ 9 ** (9 ** 9) }}", "0.2 s"),
        ("{{ 'a' * 400000000 }}", "128 MiB"),
    ],
)
def test_a_template_that_runs_away_is_stopped_and_dropped(tried, monkeypatch, template, limit):
    monkeypatch.setattr(chat_template, "_CPU_SECONDS", 0.2)
    before = resource.getrlimit(resource.RLIMIT_DATA), signal.getsignal(signal.SIGPROF)
    data = tried(template)
    assert (data.chat_template, f"takes more than {limit}" in data.template_fault) == (None, True)
    assert (resource.getrlimit(resource.RLIMIT_DATA), signal.getsignal(signal.SIGPROF)) == before


def test_text_that_is_not_jinja_is_refused(tried):
    with pytest.raises(ModelError, match=r"not valid: line 1: .* It comes from org/a"):
        tried("{% for %}")


def test_the_library_refuses_only_text_that_is_not_jinja(tiny):
    with pytest.raises(ModelError, match="The chat template is not valid: line 1"):
        LLM(tiny, chat_template="{% for %}")
    with pytest.raises(ValueError, match="has no attribute 'contnet'"):
        LLM(tiny, chat_template="{{ messages[0].contnet.strip() }}").chat([{"role": "user", "content": "Hi"}])
