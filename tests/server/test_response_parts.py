"""The parts of the Responses API that need no model: the store, the tools, pings, and reading a custom tool's input."""

import contextlib
import json
import random
import tracemalloc

import msgspec
import openai
import pytest
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from hotseat_server.apis.dialects import DIALECTS
from hotseat_server.apis.responses.history import Item
from hotseat_server.apis.responses.outputs import CustomCall
from hotseat_server.apis.responses.requests import ResponseRequest
from hotseat_server.apis.responses.store import ResponseStore, item_id, new_response_id
from hotseat_server.apis.responses.tools import OfferedTool
from hotseat_server.apis.responses.writer import ResponseWriter, event_stream
from hotseat_server.generation.events import ToolCallDelta
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.host import Host
from hotseat_server.http.body import SMALL_BODY_BYTES
from hotseat_server.http.errors import ApiError
from hotseat_spec.settings import ServerSettings


def put(store, *inputs, previous=None, owner=None, output="a", echo=()):
    name = new_response_id("0123abcd")
    items, fields = [Item("user", text) for text in inputs], {"id": name, "previous_response_id": previous}
    return (
        name if store.put(owner, json.dumps(dict(echo)).encode(), fields, items, [Item("assistant", output)]) else None
    )


def test_a_history_is_whole_or_an_error_and_the_store_keeps_its_bound():
    rng, store, expected, outcomes = random.Random(0), ResponseStore(lambda: 30_000), {}, set()
    for step in range(1500):
        owner, name = rng.choice([None, b"a"]), rng.choice([None, *list(expected)[-20:]])
        try:
            history = [item.text for item in store.history(owner, name)] if name else []
        except ApiError as error:
            outcomes.add(error.code)
            continue
        if name:
            assert (owner, history) == expected[name]
            outcomes.add(len(history))
        if name and rng.random() < 0.1:
            store.delete(owner, name)
        elif new := put(store, text := "b" * rng.randrange(20) * 50, previous=name, owner=owner, output=str(step)):
            expected[new] = (owner, [*history, text, str(step)])
            assert store.item(owner, item_id("msg", new, 0)).text == str(step)
        assert store.size <= 30_000
    assert outcomes >= {"previous_response_not_found", 2, 6}


def test_a_chain_in_use_outlives_newer_responses_and_one_that_is_too_large_pushes_nothing_out():
    store = ResponseStore(lambda: 20_000)
    last = put(store, "start")
    for turn in range(5):
        others = [put(store, f"{turn} {other} " * 250) for other in range(3)]
        last = put(store, str(turn), previous=last)
    assert put(store, "a" * 20_000) is None
    assert store.history(None, last)[0].text == "start"
    assert store.history(None, others[-1])


def test_room_is_taken_from_the_key_that_holds_the_most():
    store = ResponseStore(lambda: 60_000)
    quiet = [put(store, str(turn).ljust(1000), owner=b"quiet") for turn in range(3)]
    busy = {
        owner: [put(store, str(turn).ljust(1000), owner=owner) for turn in range(100)] for owner in (b"first", None)
    }

    def count(owner, names):
        found = 0
        for name in names:
            with contextlib.suppress(ApiError):
                found += bool(store.get(owner, name))
        return found

    assert count(b"quiet", quiet) == 3
    first, second = (count(owner, names) for owner, names in busy.items())
    assert first > 5
    assert abs(first - second) <= 1
    assert count(None, busy[None][-second:]) == second
    assert 55_000 < store.size <= 60_000


@pytest.mark.parametrize("letter", "aé你😀")
def test_a_text_is_counted_with_the_utf8_that_python_may_attach_to_it(letter):
    store = ResponseStore(lambda: 1 << 30)
    tracemalloc.start()
    msgspec.json.encode(store.history(None, put(store, letter * 100_000)))
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used <= store.size < 1.1 * used


@pytest.mark.parametrize("is_chained", [True, False])
def test_a_conversation_takes_memory_for_each_turn_once_and_no_more_than_is_counted(is_chained):
    store, names, turns, size = ResponseStore(lambda: 1 << 30), [None], 40, 5000
    tracemalloc.start()
    for count in range(1, turns + 1):
        texts = [str(turn).ljust(size) for turn in range(count - 1 if is_chained else 0, count)]
        names.append(put(store, *texts, previous=names[-1] if is_chained else None, echo={"tools": "t" * size}))
    del texts
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert turns * size < used <= store.size < 1.5 * turns * size
    for name in names[1:]:
        store.delete(None, name)
    assert store.size == 0


def parsed(**fields):
    body = ResponseRequest.parse(json.dumps({"input": "Hi"} | fields).encode())
    body.set_items([item.plain() for item in body.input])
    return body


def test_pings_before_the_first_token_open_the_stream_as_openais_sdk_needs():
    stream = event_stream(ResponseWriter(body := parsed(), "resp_a"), body.echo)
    sent = stream.ping() + stream.ping() + stream.frame_error(ApiError(503, "No model came."))
    events = [json.loads(line[6:]) for line in sent.splitlines() if line.startswith(b"data: ")]
    kinds = ["created", "in_progress", "in_progress", "error", "failed"]
    assert [(event["sequence_number"], event["type"].removeprefix("response.")) for event in events] == [
        *enumerate(kinds)
    ]
    state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    for event in TypeAdapter(list[ResponseStreamEvent]).validate_python(events):
        state.handle_event(event)
    assert events[-1]["response"]["error"]["message"] == "No model came."


@pytest.mark.parametrize("field", ["text", "call_id"])
def test_references_cannot_make_a_conversation_larger_than_a_body_may_be(field):
    with pytest.raises(ApiError, match="with what is stored"):
        parsed().set_items([Item("function_call", "")._replace(**{field: "a" * 2**20})] * 9)


def test_a_long_stored_conversation_counts_as_a_large_body_however_short_its_texts():
    (body := parsed()).set_items([Item("user", "")] * 2000)
    assert body.size > SMALL_BODY_BYTES


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("required", ("required", None, None)),
        ({"type": "function", "name": "a"}, ("required", "a", None)),
        ({"type": "function", "name": "a", "namespace": "n"}, ("required", "n__a", None)),
        ({"type": "custom", "name": "b"}, ("required", "n__b", None)),
        ({"type": "namespace", "name": "n"}, ("required", None, ["n__a", "n__b"])),
        (
            {"type": "allowed_tools", "tools": [{"type": "function", "name": "a"}, {"type": "mcp"}]},
            ("auto", None, ["a"]),
        ),
    ],
)
def test_tool_choice_finds_the_flat_names(choice, expected):
    members = [{"type": "function", "name": "a"}, {"type": "custom", "name": "b"}]
    tools = [members[0], {"type": "namespace", "name": "n", "tools": members}, {"type": "web_search"}]
    (conversation,) = parsed(tools=tools, tool_choice=choice, reasoning={"effort": "low"}).to_request().inputs
    assert ([tool.name for tool in conversation.tools], conversation.reasoning_effort) == (["a", "n__a", "n__b"], "low")
    assert (conversation.tool_choice, conversation.required_tool, conversation.allowed_tools) == expected


def test_a_custom_tools_input_comes_as_it_is_written_however_its_json_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        text, key = "".join(rng.choices('ab"\\\n\té😀u}', k=rng.randrange(12))), rng.choice(["input", "input", "patch"])
        arguments = json.dumps({key: text}, ensure_ascii=rng.random() < 0.5)
        places = sorted(rng.choices(range(len(arguments)), k=6))
        item = CustomCall("resp_a", 0, ToolCallDelta(0, "id", "a", ""), OfferedTool("", "a", True))
        cuts = zip([0, *places], [*places, None], strict=True)
        early = "".join(event["delta"] for start, end in cuts for event in item.add(arguments[start:end]))
        late = "".join(event.get("delta", "") for event in item.close("completed"))
        assert (early, late, item.body()["input"]) == ((text, "", text) if key == "input" else ("", text, text))


def test_no_two_dialects_give_different_schemas_one_name():
    """The OpenAPI document keeps only one of them."""
    pipeline, seen = Pipeline(Host(loader=None), None, ServerSettings), {}
    routes = [route for each in DIALECTS for router in each.make_routers(pipeline, False) for route in router.routes]
    for extra in filter(None, (getattr(route, "openapi_extra", None) for route in routes)):
        for name, schema in extra["requestBody"]["content"]["application/json"]["schema"].get("$defs", {}).items():
            assert seen.setdefault(name, schema) == schema, name
    assert {"MessageItem", "Message", "ToolResultBlock"} <= seen.keys()
