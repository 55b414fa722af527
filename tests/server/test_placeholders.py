"""KoboldAI Lite's placeholders become what the model's own template would have written."""

import pytest
from msgspec.structs import replace

from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.apis.kobold.requests import GenerateRequest
from hotseat_server.generation.placeholders import expand_placeholders
from tests.support.models import prepared

SYSTEM, INPUT, OUTPUT = "{{[SYSTEM]}}", "{{[INPUT]}}", "{{[OUTPUT]}}"
TAGGED = (
    "{% if messages[0].role != 'system' %}<system>Default</>{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}<assistant><think>"
)
NO_SYSTEM = "{{ raise_exception('No') if messages[0].role == 'system' }}" + TAGGED.split("{% endif %}")[1]


@pytest.fixture(scope="module")
def data(tiny):
    return prepared(tiny).tokenizer


@pytest.mark.parametrize(
    ("template", "memory", "prompt", "expected"),
    [
        (TAGGED, "", f"{INPUT}a{OUTPUT}", "<system>Default</><user>a</><assistant><think>"),
        (
            TAGGED,
            f"{SYSTEM}s{{{{[SYSTEM_END]}}}}",
            f"{INPUT}a{{{{[INPUT_END]}}}}{OUTPUT}b{SYSTEM}t{INPUT}c{OUTPUT}d",
            "<system>s|</><user>a</><assistant>b</><user>t\n\nc</><assistant><think>d",
        ),
        (TAGGED, "s", f"{OUTPUT}b{INPUT}c", "<system>s|</><user></><assistant>b</><user>c"),
        (NO_SYSTEM, f"{SYSTEM}s", f"{INPUT}a{OUTPUT}", "<user>s|\n\na</><assistant><think>"),
        (None, "s", f"{INPUT}a{OUTPUT}", "s|\n### Instruction:\na\n### Response:\n"),
        (TAGGED, "s", "A plain story", "s|A plain story"),
    ],
)
def test_a_story(data, template, memory, prompt, expected):
    request = GenerateRequest(memory=memory, prompt=prompt, replace_instruct_placeholders=True).to_request()
    (story,) = expand_placeholders(request, Tokenizer(replace(data, chat_template=template), 256)).inputs
    assert f"{story.memory}|{story.text}".removeprefix("|") == expected


def test_the_route_replaces_them_in_stop_strings_too_and_only_if_asked(sayer):
    fields = {"prompt": f"{INPUT}Hi{OUTPUT}", "stop_sequence": [INPUT, "{{[OUTPUT_END]}}", "x"]}
    assert sayer.post("/api/v1/generate", **fields, replace_instruct_placeholders=True).is_success
    assert sayer.prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<|cue_0|>"
    assert list(sayer.params.stop) == ["<|im_end|>\n<|im_start|>user", "x"]
    assert sayer.post("/api/v1/generate", **fields).is_success
    assert (sayer.prompt, list(sayer.params.stop)) == (fields["prompt"], fields["stop_sequence"])
