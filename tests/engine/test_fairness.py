"""Long prompts share their steps, and clients take turns."""

import itertools
import random
from collections import Counter

import pytest

from hotseat_engine import LLM, SamplingParams
from hotseat_engine.api.request import Request
from hotseat_engine.scheduling.sequence import Sequence
from tests.engine.test_scheduler import make, spans
from tests.support.embedders import write_tiny_embedder


class Simulation:
    """Runs a scheduler as the engine does, and notes the step of each sequence's first token and of its last."""

    def __init__(self, blocks=10_000, seats=256, budget=512):
        self.scheduler = make(blocks, seats, budget)
        self.steps, self.first, self.last = 0, {}, {}
        self._sequences, self._ids = {}, itertools.count()

    def add(self, length, client="", answer=1, start=(), **fields):
        number = next(self._ids)
        tokens = [*start, *[number + 1] * (length - len(start))]
        self._sequences[number] = Sequence(number, tokens, client=client, limit=length + answer, **fields)
        self.scheduler.add(self._sequences[number])
        return number

    def step(self, count=1):
        for _ in range(count):
            self.steps += 1
            chunks = self.scheduler.schedule({})
            for chunk in chunks:
                sequence = self._sequences[chunk.sequence_id]
                sequence.to_score = sequence.to_score[len(chunk.scored) :]
                if chunk.num_sampled:
                    sequence.tokens.append(0)
                    self.first.setdefault(sequence.id, self.steps)
                if len(sequence.tokens) == sequence.limit:
                    self.scheduler.remove(sequence)
                    self.last[sequence.id] = self.steps
        return chunks

    def steps_to_first_token(self, number, limit=2000):
        start = self.steps
        while number not in self.first:
            assert self.steps < start + limit
            self.step()
        return self.steps - start


@pytest.mark.parametrize("client", ["a", "b"])
@pytest.mark.parametrize(("length", "steps"), [(4, 1), (256, 1), (700, 3)])
def test_a_short_prompt_overtakes_long_ones(client, length, steps):
    engine = Simulation()
    for each in (60_000, 60_000, 20_000, 5000):
        engine.add(each, "a")
    engine.step(2)
    assert engine.steps_to_first_token(engine.add(length, client)) == steps


def test_a_long_prompt_keeps_half_of_each_step_and_gets_what_others_leave():
    engine = Simulation()
    long = engine.add(60_000)
    engine.step()
    short = engine.add(10)
    assert spans(engine.step()) == [(short, 0, 10), (long, 512, 502)]
    for _ in range(500):
        engine.add(100)
    assert all(spans(engine.step())[-1][::2] == (long, 256) for _ in range(20))


def test_a_cached_prefix_does_not_count_as_length():
    engine = Simulation()
    history = range(1000, 31_000)
    engine.steps_to_first_token(engine.add(len(history), start=history))
    engine.add(20_000)
    engine.step()
    assert engine.steps_to_first_token(engine.add(len(history) + 20, start=history)) == 1


def test_long_prompts_of_many_clients_compute_a_shared_start_once():
    engine = Simulation()
    numbers = [engine.add(4096 + 16, client, start=range(1000, 5096)) for client in "abcdefgh"]
    engine.steps_to_first_token(numbers[-1])
    assert engine.scheduler.counts.cached_tokens == 7 * 4096


def test_a_prompt_that_is_scored_overtakes_a_long_one_that_is_scored_too():
    engine = Simulation()
    long = engine.add(5000, to_score=range(4999))
    engine.step()
    assert engine.steps_to_first_token(engine.add(20, to_score=range(19))) == 1
    for _ in range(200):
        engine.add(20, to_score=range(19))
    assert engine.steps_to_first_token(long) <= 5000 // 64


@pytest.mark.parametrize(
    ("blocks", "length", "answer"),
    [(10_000, 4, 1000), (10_000, 400, 1), (300, 100, 200), (10_000, 700, 10)],
    ids=["no seat", "no budget", "no block", "long prompts"],
)
@pytest.mark.parametrize("head_start", [1, 40])
def test_a_flood_from_one_client_does_not_delay_another(blocks, length, answer, head_start):
    engine = Simulation(blocks)
    for _ in range(2000):
        engine.add(length, "flood", answer)
    engine.step(head_start)
    assert engine.steps_to_first_token(other := engine.add(30, "other", answer=20)) <= 2
    engine.step(19)
    assert engine.last[other] == engine.steps


def test_a_flood_of_tiny_prompts_does_not_take_all_that_a_long_one_gives_up():
    engine = Simulation()
    engine.add(60_000, "flood")
    for _ in range(2000):
        engine.add(20, "flood")
    engine.step()
    assert engine.steps_to_first_token(engine.add(200, "other")) == 1


def test_clients_that_all_flood_end_up_with_equal_shares_and_then_preempt_nothing():
    engine = Simulation(seats=12)
    for client in "abc":
        for _ in range(50):
            engine.add(4, client, answer=100)
        engine.step()
    assert Counter(each.client for each in engine.scheduler.running) == dict.fromkeys("abc", 4)
    preemptions = engine.scheduler.counts.preemptions
    engine.step(400)
    assert engine.scheduler.counts.preemptions == preemptions


def test_with_one_seat_clients_alternate():
    engine = Simulation(seats=1)
    a = [engine.add(4, "a", answer=3) for _ in range(3)]
    engine.step()
    b = [engine.add(4, "b", answer=3) for _ in range(2)]
    engine.step(14)
    assert list(engine.last) == [a[0], b[0], a[1], b[1], a[2]]


def test_priority_goes_before_turns():
    engine = Simulation(seats=2)
    urgent = [engine.add(4, "a", answer=3, priority=-1) for _ in range(4)]
    other = engine.add(4, "b")
    engine.step(7)
    assert list(engine.last) == [*urgent, other]


def test_a_prompt_that_would_fill_the_cache_waits_and_stalls_no_stream():
    engine = Simulation(blocks=100)
    streams = [engine.add(30, "a", answer=50) for _ in range(10)]
    engine.step()
    engine.steps_to_first_token(engine.add(1500, "b"))
    assert [engine.last[each] for each in streams] == [50] * 10
    assert engine.scheduler.counts.preemptions == 0


def test_short_prompts_pass_a_long_one_that_waits_for_room_but_not_for_ever():
    engine = Simulation(blocks=200)
    engine.add(2000, "a", answer=40)
    engine.step(5)
    long = engine.add(3190, "b")
    assert engine.steps_to_first_token(engine.add(4, "c", answer=10)) == 1
    for _ in range(70):
        engine.add(4, "c", answer=10)
        engine.add(4, "b", answer=10)
        engine.step()
    assert long in engine.last


def test_prompts_leave_every_stream_its_token():
    engine = Simulation()
    streams = {engine.add(4, "a", answer=100) for _ in range(100)}
    engine.step()
    for client in "bcd":
        engine.add(5000, client)
    assert all(streams <= {chunk.sequence_id for chunk in engine.step()} for _ in range(20))


@pytest.mark.parametrize("seed", range(6))
def test_endless_traffic_starves_no_client(seed):
    rng = random.Random(seed)
    engine = Simulation(blocks=40, seats=rng.choice([1, 3, 16]), budget=rng.choice([16, 64]))
    victims = []
    for step in range(1500):
        if engine.scheduler.stats().waiting < 40:
            engine.add(rng.choice([2, 2, 10, 40, 300]), rng.choice("aab"), answer=rng.randint(1, 12))
        if step in (50, 100):
            victims.append(engine.add(rng.choice([4, 200, 620]), "victim", answer=16))
        engine.step()
    assert all(victim in engine.last for victim in victims)


def test_clients_of_an_embedding_model_take_turns(tmp_path):
    embedder = LLM(write_tiny_embedder(tmp_path), device="cpu", max_num_seqs=4)._engine
    for number, client in enumerate("a" * 20 + "bbbc"):
        embedder.add(Request(number, [1, 2, 3], SamplingParams(), client))
    embedder.abort(1)
    steps = [[delta.request_id for delta in embedder.step()] for _ in range(3)]
    assert steps == [[0, 20, 23, 2], [21, 3, 22, 4], [5, 6, 7, 8]]
    assert embedder.stats().waiting == 11
