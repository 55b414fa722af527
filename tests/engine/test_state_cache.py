"""The cache of recurrent layers, against a pretend model whose state is the salt and all the tokens so far."""

import itertools
import random
from collections import Counter

import pytest

from hotseat_engine.execution.layout import Shape, lay_out
from hotseat_engine.scheduling import states
from hotseat_engine.scheduling.cache_manager import CacheManager
from hotseat_engine.scheduling.scheduler import Scheduler
from hotseat_engine.scheduling.sequence import Sequence
from hotseat_engine.spec.cache_plan import CachePlan
from hotseat_engine.spec.state import PagedKV, RecurrentState
from hotseat_kernels import BLOCK_SIZE

STATE = RecurrentState(channels=1, width=2, heads=1, key_size=1, value_size=1)


def text(length, seed=0):
    return list(random.Random(seed).randbytes(length))


def whole_blocks(length):
    return length - length % BLOCK_SIZE


def cache_plan(windows, budget):
    layers = [STATE, None, *(PagedKV(kv_heads=1, head_size=1, window=window) for window in windows)]
    return CachePlan.for_layers(layers, [range(len(layers))], 2, budget)


class Pretend:
    """Drives a scheduler as the engine does, and checks what every step reads and writes."""

    def __init__(self, slots=64, blocks=2000, seats=16, budget=512, windows=(0,)):
        counts = blocks if isinstance(blocks, list) else [blocks] * len(windows)
        self.cache = CacheManager(cache_plan(windows, budget).with_blocks(counts, slots))
        self.scheduler = Scheduler(self.cache, seats, budget)
        self.live, self.computed, self.steps = {}, 0, 0
        self._windows, self._states, self._keys, self._ids = windows, {}, {}, itertools.count()

    def add(self, prompt, answer=1, **fields):
        sequence = Sequence(next(self._ids), list(prompt), limit=len(prompt) + answer, **fields)
        self.live[sequence.id] = sequence
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        self.scheduler.remove(self.live.pop(sequence.id))

    def rewind(self, sequence, count):
        del sequence.tokens[len(sequence.tokens) - count :]
        self.scheduler.recompute(sequence)

    def step(self):
        for chunk in self.compute(self.scheduler.schedule({})):
            if chunk.num_sampled:
                (sequence := self.live[chunk.sequence_id]).tokens.append(sequence.id % 256)
                if len(sequence.tokens) == sequence.limit:
                    self.end(sequence)

    def drain(self):
        while self.live:
            self.step()

    def answer(self, prompt, answer=1, **fields):
        sequence = self.add(prompt, answer, **fields)
        self.drain()
        return sequence

    def compute(self, chunks, sampled=None):
        """Reads the step as the kernels would. `sampled` has the pending tokens, by sequence id."""
        if not chunks:
            return chunks
        step, texts = lay_out(chunks, 256), []
        for chunk in chunks:
            sequence = self.live[chunk.sequence_id]
            tokens = chunk.tokens if chunk.pending is None else [*chunk.tokens[:-1], sampled[sequence.id]]
            texts.append((sequence.salt, bytes(sequence.tokens[: chunk.start] + tokens)))
        self._check_states(step, chunks, texts)
        for group, window in enumerate(self._windows):
            self._check_keys(group, window, chunks, texts)
        self.computed, self.steps = self.computed + len(step.tokens), self.steps + 1
        return chunks

    def _check_states(self, step, chunks, texts):
        sources, targets = step.block_starts[-1], step.slots[-1]
        stored = [slot for slot in targets if slot >= 0]
        assert len(set(stored)) == len(stored)
        assert all(slot < self.cache._states.pool.size for slot in stored)
        written = {}
        for index, (chunk, (salt, tokens)) in enumerate(zip(chunks, texts, strict=True)):
            assert (
                self._states[sources[index]] == (salt, tokens[: chunk.start]) if chunk.start else sources[index] == -1
            )
            for end, slot in enumerate(targets[slice(*step.query_starts[index : index + 2])], chunk.start + 1):
                if slot >= 0:
                    assert slot not in sources[:index] + sources[index + 1 :]
                    written[slot] = salt, tokens[:end]
        self._states |= written

    def _check_keys(self, group, window, chunks, texts):
        def slot(chunk, position):
            return group, chunk.blocks[group][position // BLOCK_SIZE], position % BLOCK_SIZE

        for chunk, (salt, tokens) in zip(chunks, texts, strict=True):
            self._keys |= {slot(chunk, at): hash((salt, tokens[: at + 1])) for at in range(chunk.start, len(tokens))}
        for chunk, (salt, tokens) in zip(chunks, texts, strict=True):
            first = max(chunk.start + 1 - window, 0) if window else 0
            for at in [*range(first, chunk.start, BLOCK_SIZE), *range(first, chunk.start)[-1:]]:
                assert self._keys[slot(chunk, at)] == hash((salt, tokens[: at + 1]))

    def snapshots(self, sequence):
        found = self.cache._states.pool.by_hash
        return [(index + 1) * BLOCK_SIZE for index, name in enumerate(sequence.hashes) if name in found]


@pytest.mark.parametrize(("windows", "budget"), [((0,), 512), ((), 24)], ids=str)
def test_a_next_turn_loses_only_a_partial_block_at_every_alignment(windows, budget):
    for length, answer in zip(range(33, 65), itertools.cycle([1, 5, 40, 77, 16])):
        # The template may drop the end of the prompt with the answer, and a stop string the end of the answer.
        for lost in (1, 2, 17, answer, answer + 4, answer + 17):
            model = Pretend(slots=8, blocks=30, budget=budget, windows=windows)
            first = model.answer(text(length), answer)
            shared = len(first.tokens) - lost
            assert model.answer(first.tokens[:shared] + text(20, 1)).num_cached == whole_blocks(shared)


@pytest.mark.parametrize("windows", [(0,), ()], ids=str)
@pytest.mark.parametrize("in_common", [0, 9, 16])
def test_the_third_request_reuses_a_system_prompt_at_every_alignment(windows, in_common):
    for length in range(16, 48):
        model, system = Pretend(slots=8, blocks=30, windows=windows), text(length)
        for seed in (1, 2):
            model.answer(system + text(in_common, 9) + text(60, seed), 40)
        assert model.answer(system + text(60, 3)).num_cached == whole_blocks(length)


def test_only_the_same_salt_shares_a_state():
    model = Pretend(windows=())
    assert [model.answer(text(40), salt=salt).num_cached for salt in "abab"] == [0, 0, 32, 32]


@pytest.mark.parametrize("budget", [512, 40])
def test_requests_that_arrive_together_compute_their_prefix_once(budget):
    model = Pretend(budget=budget)
    twins = [model.add(text(100)) for _ in range(4)]
    model.drain()
    assert [each.num_cached for each in twins] == [0, 96, 96, 96]
    assert model.computed == 100 + 3 * 4


def test_waiting_through_many_steps_for_a_state_evicts_no_chat():
    model = Pretend(slots=40, blocks=20000, seats=16)
    chats = [model.answer(text(100, 50 + number), 20) for number in range(8)]
    for number in range(3):
        model.add(text(20, 90 + number), 400, client="streams")
    model.step()
    twins = [model.add(text(16000), 2) for _ in range(2)]
    while any(each.id in model.live for each in twins):
        model.step()
    assert [each.num_cached for each in twins] == [0, 15984]
    assert all(map(model.snapshots, chats))


def test_a_request_that_waits_for_a_state_has_it_taken_where_they_part_and_lets_others_pass():
    model = Pretend()
    sequences = [model.add(text(70, system) + text(60, own)) for system, own in [(0, 2), (0, 3), (1, 4), (1, 5)]]
    model.drain()
    assert ([each.num_cached for each in sequences], model.steps) == ([0, 64, 0, 64], 2)


def test_a_long_answer_keeps_few_snapshots_and_leaves_those_of_others():
    model = Pretend(slots=16)
    other = model.answer(text(40, 1))
    long = model.answer(text(40), 1000)
    assert (model.snapshots(other), model.snapshots(long)) == ([16, 32], [16, 32, 768, 1008, 1024])


def test_a_snapshot_that_another_request_has_used_is_not_dropped():
    model = Pretend()
    long = model.add(text(10), 200)
    while len(long.tokens) < 100:
        model.step()
    fork = model.answer([*long.tokens[:96], 255])
    assert (fork.num_cached, model.snapshots(long)) == (96, [80, 96, 192, 208])


def test_snapshots_are_evicted_by_recency_and_a_system_prompt_outlasts_a_full_batch():
    model, system = Pretend(slots=12), text(64)
    old = model.answer(text(40, 1))
    for seed in (2, 3):
        model.answer(system + text(50, seed))
    batch = [model.add(system + text(50, seed), 70 + seed) for seed in range(4, 34)]
    model.step()
    assert (len(model.scheduler.running), model.scheduler.stats().cache_usage) == (9, 1)
    model.drain()
    assert {each.num_cached for each in batch} == {64}
    assert (model.snapshots(old), model.scheduler.stats().preemptions) == ([], 0)


def test_chats_keep_their_states_between_turns_while_many_answers_are_written():
    model = Pretend(slots=44)
    chats = [text(200, seed) for seed in range(16)]
    for turn in range(3):
        # One half of the chats waits while the other is answered.
        for half in (chats[:8], chats[8:]):
            sequences = [model.add(chat, 60) for chat in half]
            model.drain()
            for chat, sequence in zip(half, sequences, strict=True):
                assert len(chat) - sequence.num_cached < 60 + 20 + 24 or not turn
                chat[:] = sequence.tokens + text(20, turn)


def test_chats_that_take_turns_need_fewer_than_two_slots_each_though_ended_ones_have_filled_the_pool():
    model, rng = Pretend(slots=20), random.Random(0)
    for seed in range(40):
        model.answer(text(70, 100 + seed), 20)
    chats = [text(100, seed) for seed in range(12)]
    last_prompts = [0] * len(chats)
    for turn in range(4):
        for index, chat in enumerate(chats):
            sequence = model.answer(chat, 40)
            assert sequence.num_cached >= whole_blocks(last_prompts[index] - 8)
            last_prompts[index] = len(chat)
            chat[:] = sequence.tokens + text(rng.randint(10, 60), turn)


@pytest.mark.parametrize(("steps", "resumes_at"), [(2, 1024), (60, 2048)])
def test_a_preempted_request_resumes_at_its_last_block(steps, resumes_at):
    model = Pretend(seats=1)
    long = model.add(text(2000), 100, priority=1)
    for _ in range(steps):
        model.step()
    model.add(text(5, 1))
    model.step()
    assert model.scheduler.stats().preemptions == 1
    assert model.compute(model.scheduler.schedule({}))[0].start == resumes_at
    assert long.num_cached == 0


def test_a_long_prompt_with_another_ending_does_not_start_from_nothing():
    model = Pretend()
    model.answer(text(5000))
    assert [model.answer(text(5000)[:shared] + text(9, 1)).num_cached for shared in (4900, 4400)] == [4864, 4096]


@pytest.mark.parametrize("earlier", [0, 100], ids=["in an empty pool", "in a full one"])
def test_a_rewind_across_a_block_resumes_at_the_block_before(earlier):
    model = Pretend(slots=16)
    for seed in range(earlier):
        model.answer(text(40, seed + 1), 20)
    sequence = model.add(text(10), 200)
    while len(sequence.tokens) < 130:
        model.step()
    model.rewind(sequence, 5)
    assert model.compute(model.scheduler.schedule({}))[0].start == 112


def test_drafts_are_cut_to_half_of_the_slots():
    model = Pretend(slots=8)
    sequence = model.add(text(5), 99)
    model.step()
    assert model.compute(model.scheduler.schedule({sequence.id: [1, 2, 3, 4, 5]}))[0].drafts == [1, 2, 3]


def test_a_client_gets_its_turn_when_another_has_every_slot_that_may_run():
    model = Pretend(slots=4)
    greedy = [model.add(text(40, seed), 50, client="a") for seed in range(6)]
    for _ in range(3):
        model.step()
    late = model.add(text(40, 9), 2, client="b")
    for _ in range(3):
        model.step()
    assert (late.id in model.live, len(model.live), model.scheduler.stats().preemptions) == (False, 6, 1)
    model.drain()
    assert {len(each.tokens) for each in greedy} == {90}


@pytest.mark.parametrize("group", [0, 1], ids=["blocks", "states"])
def test_a_leak_is_noticed_when_the_last_sequence_ends(group):
    model = Pretend()
    model.cache._all_groups[group].pool.take(1)
    with pytest.raises(AssertionError, match="The cache has lost"):
        model.answer(text(5))


def test_the_memory_of_prompts_is_bounded(monkeypatch):
    monkeypatch.setattr(states, "_MAX_SEEN_BLOCKS", 10)
    model = Pretend()
    for seed in range(5):
        model.answer(text(100, seed))
    assert len(model.cache._states._seen) == 10


def test_padding_reads_and_stores_no_state():
    model = Pretend()
    model.add(text(3))
    packed = lay_out(model.scheduler.schedule({}), 256).pack(shape := Shape(4, 2, 2, 4)).tolist()
    end = sum(shape.lengths(2).values())
    assert (packed[end - 8 : end - 4], packed[end - 2 : end]) == ([-1, -1, 0, -1], [-1, -1])


def random_traffic(seed, windows):
    rng, seen = random.Random(f"{seed}{windows}"), Counter()
    budget, is_async = rng.choice([1, 7, 32, 200]), seed % 3 == 0
    blocks = [
        each.num_blocks + rng.choice([0, 4, 40]) for each in cache_plan(windows, budget).for_one_sequence(160).groups
    ]
    model = Pretend(rng.choice([2, 3, 5, 12, 50]), blocks, rng.randint(1, 8), budget, windows)
    scheduler, live = model.scheduler, model.live
    stems, arrivals, in_flight = [rng.choices(range(3), k=80) for _ in range(2)], 20, {}

    def update(sequence, tokens, had_drafts=False):
        sequence.tokens += tokens
        if had_drafts:
            scheduler.confirm(sequence)
        if len(sequence.tokens) == sequence.limit or rng.random() < 0.01:
            stems.append(sequence.tokens[:100])
            model.end(sequence)
        elif not is_async and rng.random() < 0.02:
            model.rewind(sequence, min(rng.choice([1, 3, 20]), len(sequence.tokens) - sequence.prompt_length))

    for _ in range(20_000):
        while arrivals and rng.random() < 0.3:
            prompt = rng.choice(stems)[: rng.randint(1, 110)] + rng.choices(range(3), k=rng.choice([0, 12]))
            fields = {"priority": rng.choice([0, 0, 1, 2]), "client": rng.choice("aaabc"), "salt": rng.choice("aaab")}
            model.add(prompt, rng.randint(1, 48), to_score=range(rng.choice([0, 0, 0, len(prompt) - 1])), **fields)
            arrivals -= 1
        if live and rng.random() < 0.01:
            model.end(rng.choice(list(live.values())))
        for sequence in live.values():
            sequence.paused = rng.random() < 0.05
        drafts = {
            each.id: rng.choices(range(3), k=min(rng.choice([0, 0, 2, 20]), each.limit - len(each.tokens) - 1))
            for each in live.values()
        }
        chunks = scheduler.schedule({} if is_async else drafts)
        assert chunks or not live or in_flight or any(each.paused for each in live.values())
        seen["deferred"] += any(each.deferred for each in live.values())
        is_interrupted = rng.random() < 0.002
        if not is_interrupted:
            model.compute(chunks, in_flight)
        # As in the engine, the tokens of the step before arrive after this one has been launched.
        for sequence in [live[number] for number in in_flight if number in live]:
            sequence.pending = None
            if not is_interrupted:
                update(sequence, [in_flight[sequence.id]])
        in_flight = {}
        if is_interrupted:
            scheduler.restart()
            continue
        for chunk in chunks:
            if (sequence := live.get(chunk.sequence_id)) is None:
                continue
            sequence.to_score = sequence.to_score[len(chunk.scored) :]
            if chunk.num_sampled and is_async:
                sequence.pending, in_flight[sequence.id] = 0, rng.randrange(3)
            elif chunk.num_sampled:
                accepted = chunk.drafts[: rng.randint(0, len(chunk.drafts))]
                seen.update(accepted=len(accepted), rejected=len(chunk.drafts) - len(accepted))
                update(sequence, [*accepted, rng.randrange(3)], bool(chunk.drafts))
        if not live and not arrivals:
            break
    stats, pool = scheduler.stats(), model.cache._states.pool
    assert not live
    assert (stats.cache_usage, pool.num_free, set(pool._users)) == (0, pool.size, {0})
    assert sorted(itertools.chain(*pool._deadlines.values())) == sorted(pool.by_hash.values())
    return seen + Counter(cached=stats.cached_tokens, preempted=stats.preemptions)


@pytest.mark.parametrize("windows", [(0,), (), (0, 20)], ids=str)
@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 60), marks=pytest.mark.slow)], ids=["few", "many"])
def test_random_traffic_always_reads_its_own_state_and_leaks_nothing(seeds, windows):
    seen = sum((random_traffic(seed, windows) for seed in seeds), Counter())
    assert set(seen) == {"deferred", "accepted", "rejected", "cached", "preempted"}
