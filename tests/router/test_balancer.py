"""The choice of a pod, and what it reads from a request."""

import asyncio
import json
import random
from collections import Counter

import pytest

from hotseat_router import peek
from hotseat_router.balancer import Balancer
from hotseat_spec.server_status import ModelStatus, ServerStatus

OLD, NEW = ({"id": name, "source": name} for name in ("old", "new"))
SWITCHING = {"is_busy": True, "serving": OLD, "wanted": NEW}


def pod(ready=True, **models):
    fields = {name: {"state": each} if isinstance(each, str) else each for name, each in models.items()}
    statuses = [ModelStatus(**{"name": name, "bytes": 10} | each) for name, each in fields.items()]
    return ServerStatus(phase="Serving", ready=ready, models=statuses)


def balancer(**pods):
    made = Balancer()
    for name, status in pods.items():
        made.update(name, status, 0)
    return made


def once(chooser, name, now=0, marks=()):
    chooser.finish(choice := chooser.choose(name, now, marks), now)
    return choice.pod


def test_the_order_of_preference():
    order = [
        pod(a="Loaded"),
        pod(a={"state": "Loaded", **SWITCHING}),
        pod(a="Loading"),
        pod(a="Parked"),
        pod(a={"state": "Loading", **SWITCHING}),
        pod(a="Unloaded"),
        pod(ready=False, a="Loaded"),
    ]
    never = {"lacks": pod(b="Loaded"), "refuses": pod(a={"state": "Loading", "accepting": False})}
    chooser = balancer(**never, **{str(rank): order[rank] for rank in reversed(range(len(order)))})
    for rank in range(len(order)):
        assert once(chooser, "a") == str(rank)
        chooser.remove(str(rank))
    assert chooser.choose("a", 0) is None


def test_cold_models_spread_and_stay_though_the_statuses_lag():
    cold = pod(**dict.fromkeys("abcdef", "Unloaded"))
    chooser = balancer(p=cold, q=cold, r=cold)
    first = [once(chooser, name) for name in "abc"]
    assert sorted(first) == ["p", "q", "r"]
    for name in "pqr":
        chooser.update(name, cold, 0.5)
    assert [once(chooser, name, 0.6) for name in "abc"] == first


def test_a_cold_model_goes_where_it_costs_least():
    def full(**victim):
        return pod(a="Unloaded", x={"state": "Loaded", "pinned": True}, y={"state": "Loaded", **victim})

    costs = [pod(a="Unloaded", x="Loaded"), full(idle_seconds=99), full(idle_seconds=1), full(running=1)]
    for names in ("pqrs", "srqp", "qspr"):
        chooser = balancer(**dict(zip(names, costs, strict=True)))
        for name in names:
            assert once(chooser, "a") == name
            chooser.remove(name)


def test_two_routers_agree_though_they_see_different_loads():
    names, rng, places = [f"m{number}" for number in range(40)], random.Random(0), set()

    def router():
        cold, pods = dict.fromkeys(names, "Unloaded"), rng.sample("pqrst", 5)
        return balancer(**{each: pod(**cold, x={"state": "Loaded", "running": rng.randint(3, 5)}) for each in pods})

    for name in names:
        places.add(place := once(router(), name))
        assert once(router(), name) == place
    assert len(places) == 5


def test_a_busy_model_gets_a_replica_and_gives_it_up_only_after_a_while():
    chooser = balancer(p=pod(a="Loaded", b="Parked"), q=pod(a="Parked", b="Parked"), r=pod(a="Unloaded", b="Parked"))
    running = [chooser.choose("a", 0) for _ in range(7)]
    assert {choice.pod for choice in running} == {"p"}, "a burst is not yet a busy model"
    assert Counter(once(chooser, "a", 1 + step / 2) for step in range(16)) == {"p": 15, "q": 1}
    chooser.update("q", pod(a="Loaded", b="Parked"), 9)
    assert once(chooser, "a", 9) == "q"
    for choice in running:
        chooser.finish(choice, 10)
    assert {once(chooser, "a", 12, [mark]) for mark in range(20)} == {"p", "q"}
    assert len({once(chooser, "a", 200, [mark]) for mark in range(20, 40)}) == 1


def test_a_busy_model_takes_no_other_busy_models_place():
    chooser = balancer(
        p=pod(a={"state": "Loaded", "running": 50}), q=pod(a="Parked", b={"state": "Loaded", "running": 1})
    )
    assert {once(chooser, "a", now) for now in range(30)} == {"p"}


def test_a_conversation_keeps_its_pod_within_a_bound_on_load():
    chooser, other = (balancer(**dict.fromkeys(names, pod(a="Loaded"))) for names in ("pqr", "rqp"))
    homes = [once(chooser, "a", 0, [mark]) for mark in range(90)]
    assert homes == [once(other, "a", 0, [mark]) for mark in range(90)] and min(Counter(homes).values()) > 20
    chooser.update("s", pod(a="Loaded"), 0)
    assert homes == [once(chooser, "a", 0, [mark]) for mark in range(90)]
    flood = [chooser.choose("a", 0, [0]) for _ in range(200)]
    assert [choice.pod for choice in flood[:4]] == [homes[0]] * 4
    assert max(Counter(choice.pod for choice in flood).values()) < 75


SYSTEM = "Be kind. " * 2000


def turns(number, count):
    texts = [f"Question {number} is about a thing of its own.", "An answer.", "And then?", "Another.", "More?"]
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts[:count])]


def in_parts(messages):
    last = messages[-1] | {"content": [{"type": "text", "text": messages[-1]["content"], "cache_control": {}}]}
    return [*messages[:-1], last]


def flat(messages):
    return SYSTEM + "".join(f"\n{each['role']}: {each['content']}" for each in messages) + "\nassistant:"


@pytest.mark.parametrize(
    "shape",
    [
        lambda chat: {"messages": [{"role": "system", "content": SYSTEM}, *chat]},
        lambda chat: {"messages": [{"role": "assistant", "content": "Welcome!"}, *chat]},
        lambda chat: {"system": SYSTEM, "messages": in_parts(chat)},
        lambda chat: {"instructions": SYSTEM, "input": chat if chat[1:] else chat[0]["content"]},
        lambda chat: {"prompt": flat(chat)},
        lambda chat: {"prompt": list(flat(chat)[-400 - len(flat(chat)) + len(flat(chat[:1])) :].encode())},
        lambda chat: {"memory": SYSTEM, "prompt": flat(chat)[len(SYSTEM) :]},
        lambda chat: {"prompt_cache_key": chat[0]["content"], "messages": chat[-1:]},
    ],
)
def test_chats_with_one_system_prompt_spread_and_later_turns_follow(shape):
    chooser = balancer(**dict.fromkeys("pqr", pod(a="Loaded")))

    def places(count):
        return [once(chooser, "a", 0, peek.conversation_marks(shape(turns(each, count)), {})) for each in range(18)]

    assert (first := places(1)) == places(3) == places(5) and len(set(first)) == 3


def test_a_session_header_wins_and_embeddings_have_no_conversation():
    marks = [peek.conversation_marks({"messages": turns(each, 1)}, {"x-session-id": "s"}) for each in (1, 2)]
    assert marks[0] == marks[1] != []
    assert peek.conversation_marks({"input": "text"}, {}) == peek.conversation_marks({"input": ["text"]}, {}) == []


def test_any_json_gives_its_top_level_model(monkeypatch):
    monkeypatch.setattr(peek, "_HEAD_BYTES", 20)
    monkeypatch.setattr(peek, "_SCAN_BYTES", 7)
    monkeypatch.setattr(peek, "_MAX_FIELD_BYTES", 90)
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(['"', "\\", "{", "]", '"model": "x"', "é", " "], k=rng.randint(0, 6)))

    def value(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice([text(), text(), 1, None, "user"])
        keys = ("model", "role", "content", "text", text())
        return rng.choice([[value(depth - 1) for _ in range(2)], {rng.choice(keys): value(depth - 1) for _ in "ab"}])

    async def check():
        for _ in range(200):
            name = "m" + text()[:9]
            fields = [(key, value(3)) for key in ("messages", "prompt", "input", "system", 'a"model')]
            body = dict(rng.sample([*fields, ("model", name)], 6))
            assert (await peek.read_fields(memoryview(json.dumps(body).encode()), {}))["model"] == name
            peek.conversation_marks(body, {})

    asyncio.run(check())
