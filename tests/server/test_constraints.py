"""Thoughts, tools, schemas and stops together, on a random model, which only a grammar can make write a valid call."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pydantic
import pytest
import transformers

from hotseat_server.chat.answers.formats import CALL_FORMATS, REASONING_FORMATS
from tests.support.adapters import write_lora
from tests.support.models import EOS, byte_tokenizer, write_tiny
from tests.support.server import Server, wait_for

pytestmark = pytest.mark.slow

TEMPLATES = Path(os.environ.get("HOTSEAT_TEST_TEMPLATES") or Path(__file__).parents[3] / "shared/models/templates")
MARKERS = sorted(
    {marker for row in (*CALL_FORMATS, *REASONING_FORMATS) for marker in row.markers}
    | {marker for row in CALL_FORMATS for marker in row.stop_markers}
)
TOKENIZER = byte_tokenizer()
TOKENIZER.add_special_tokens(MARKERS)
PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}"


class Leg(pydantic.BaseModel, extra="forbid", strict=True):
    code: str = pydantic.Field(pattern="^[0-9]{2}$")
    is_late: bool


class Trip(pydantic.BaseModel, extra="forbid", strict=True):
    city: str = pydantic.Field(max_length=4)
    days: int | None = pydantic.Field(ge=1, le=9)
    legs: list[Leg] = pydantic.Field(max_length=2)
    zip: str = pydantic.Field(pattern="^[0-9]{3}$")


TOOLS = [
    {"function": {"name": name, "description": "Plans.", "parameters": Trip.model_json_schema(), "strict": True}}
    for name in ("plan", "plan_again")
]
FORMAT = {"type": "json_schema", "json_schema": {"schema": Leg.model_json_schema()}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its vocabulary has every format's markers as special tokens."""
    model = write_tiny(
        tmp_path_factory.mktemp("model"), vocab_size=TOKENIZER.get_vocab_size(), max_position_embeddings=16_384
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=TOKENIZER, eos_token="<eos>", bos_token="<eos>")
    tokenizer.chat_template = PLAIN
    tokenizer.save_pretrained(model)
    return model


@pytest.fixture(scope="module")
def marked(model, tmp_path_factory):
    """A request brings the template."""
    folder = tmp_path_factory.mktemp("marked")
    adapter = write_lora(folder / "adapter", model)
    flags = ("--trust-request-chat-template", "--speculative-tokens", 3, "--lora-modules", f"tuned={adapter}")
    with Server(folder, model, *flags) as server:
        server.settled()
        yield server


def post(server, start="", **fields):
    """The model writes `start` as far as the grammar lets it, and then what it likes."""
    tokens, count = TOKENIZER.encode(start).ids, TOKENIZER.get_vocab_size()
    bans = [([other for other in range(count) if other != token], at, 1) for at, token in enumerate(tokens)]
    body = {"messages": [{"role": "user", "content": "Hi"}], "seed": 0, "max_tokens": 400, "token_ban_ranges": bans}
    return server.http.post("/v1/chat/completions", json=body | fields)


def messages(server, start="", **fields):
    response = post(server, start, **fields)
    assert response.is_success, response.text
    return [choice["message"] for choice in response.json()["choices"]]


def called(message):
    (call,) = message["tool_calls"]
    Trip.model_validate_json(call["function"]["arguments"])
    return call["function"]["name"]


@pytest.mark.parametrize("path", sorted(TEMPLATES.glob("*.jinja")), ids=lambda path: path.stem)
def test_a_published_template_gives_valid_calls_and_answers(marked, path):
    asked = {"chat_template": path.read_text(), "tools": TOOLS, "parallel_tool_calls": False, "n": 3}
    # The bias ends any thought soon.
    closers = [TOKENIZER.encode(row.closer).ids[0] for row in REASONING_FORMATS]
    asked["logit_bias"] = dict.fromkeys(closers, 6)
    assert {called(message) for message in messages(marked, **asked, tool_choice="required")} <= {"plan", "plan_again"}
    for message in messages(marked, **asked, response_format=FORMAT):
        assert called(message) if message.get("tool_calls") else Leg.model_validate_json(message["content"])


@pytest.mark.parametrize("layout", CALL_FORMATS, ids=lambda row: row.name)
def test_a_call_that_the_model_begins_is_allowed_and_valid(marked, layout):
    if layout.hint:
        template = f"{PLAIN}{layout.hint}"
    else:
        sample = layout.write([("get_forecast", {"city": "Tromso", "days": 3})]) + "".join(layout.stop_markers)
        template = (
            "{{ tools }}{% for m in messages %}{{ m.content }}"
            "{% if m.tool_calls %}{{ " + json.dumps(sample, ensure_ascii=False) + " }}{% endif %}{% endfor %}"
        )
    start = (layout.openers[0] if layout.is_bare else "") + layout.start + layout.before_name + "plan"
    choice = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "plan_again"}}]},
    }
    asked = {"chat_template": template, "tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "n": 2}
    assert list(map(called, messages(marked, start, **asked))) == ["plan_again"] * 2


@pytest.mark.parametrize(("template", "opener"), [(PLAIN, "<think>"), (PLAIN + "<think>\n", "")])
def test_what_is_asked_of_the_answer_leaves_the_thought_alone(marked, template, opener):
    def answer(text="", **fields):
        (message,) = messages(marked, f"{opener}Hm.\nSo.</think>\n\n{text}", chat_template=template, **fields)
        assert message["reasoning_content"] == "Hm.\nSo."
        return message

    Leg.model_validate_json(answer(response_format=FORMAT)["content"])
    assert answer(guided_regex="[0-9]{3}")["content"].isdigit()
    assert answer(guided_choice=["yes", "no"], model="tuned")["content"] in ("yes", "no")
    assert answer(guided_grammar='root ::= "(" root ")" | "x"')["content"].strip("()") == "x"
    assert answer("Yes. No", stop=["\n", "."])["content"] == "Yes"
    assert called(answer(tools=TOOLS, tool_choice={"function": {"name": "plan"}}, stop="H")) == "plan"
    assert answer("Fine.<eos>", tools=TOOLS)["content"] == "Fine."


def test_a_thought_that_the_template_closed_is_not_opened_again(marked):
    template = PLAIN + "<think>\n\n</think>\n\n"
    (message,) = messages(marked, "<think>", chat_template=template, guided_choice=["yes"])
    assert (message["content"], message.get("reasoning_content")) == ("yes", None)


def test_the_token_that_hands_over_to_the_tools_ends_the_answer(marked):
    template = "{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    template += """{% for m in messages if m.tool_calls %}{"name": "get_forecast", "parameters": """
    template += "{{ m.tool_calls[0].function.arguments | tojson }}}{% endfor %}"
    for tool in ({"name": "now"}, {"name": "now", "strict": True}):
        said = '<|python_tag|>{"name": "now", "parameters": {}}<|eom_id|>More'
        response = post(marked, said, chat_template=template, tools=[{"function": tool}], logit_bias={EOS: -100})
        assert response.json()["choices"][0]["stop_reason"] == TOKENIZER.token_to_id("<|eom_id|>")


def test_beam_search_passes_over_a_stop_in_the_thought_and_refuses_strict_tools(marked):
    asked = {"use_beam_search": True, "n": 2, "max_tokens": 12, "chat_template": PLAIN + "<think>"}
    free = messages(marked, **asked)
    assert messages(marked, **asked, stop=[free[0]["reasoning_content"][1]]) == free
    refusal = post(marked, **asked, tools=TOOLS).json()["error"]
    assert (refusal["param"], "strict" in refusal["message"]) == ("use_beam_search", True)


def test_a_forced_call_is_run_again_after_its_engine_dies(marked):
    asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    (engine,) = marked.workers()
    engine.suspend()
    with ThreadPoolExecutor() as threads:
        try:
            answer = threads.submit(messages, marked, "<tool_call>", **asked)
            wait_for(lambda: marked.http.get("/api/extra/perf").json()["queue"])
        finally:
            engine.kill()
    assert called(answer.result()[0])


def test_a_switch_does_not_wait_for_a_compile_and_the_call_fits_the_new_model(server, model):
    def compiler():
        children = psutil.Process(server.process.pid).children()
        return next((each for each in children if "hotseat_server.generation.grammars" in each.cmdline()), None)

    asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "token_ban_ranges": []}
    # The new model may open a thought, which a random one is slow to close.
    asked["max_tokens"] = 8000
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(messages, server, **asked)
        (stalled := wait_for(compiler)).suspend()
        try:
            assert server.http.post("/v1/model/load", json={"model": str(model)}).is_success
            assert not answer.done()
        finally:
            stalled.resume()
    assert called(answer.result()[0])
