"""The scheduler against a pretend cache, whose slots hold the whole prefix that their token ends."""

import random

import pytest

from hotseat_engine.scheduling.blocks import BlockPool
from hotseat_engine.scheduling.cache_manager import CacheManager
from hotseat_engine.scheduling.scheduler import Scheduler
from hotseat_engine.scheduling.sequence import Sequence
from hotseat_engine.spec.cache_plan import CachePlan
from hotseat_engine.spec.state import PagedKV
from hotseat_kernels import BLOCK_SIZE


def cache_plan(windows, token_budget):
    states = [PagedKV(kv_heads=1, head_size=1, window=window) for window in windows]
    return CachePlan.for_layers(states, [range(len(states))], 2, token_budget)


def make(num_blocks, max_sequences, token_budget, windows=(0,)):
    counts = num_blocks if isinstance(num_blocks, list) else [num_blocks] * len(windows)
    return Scheduler(CacheManager(cache_plan(windows, token_budget).with_blocks(counts)), max_sequences, token_budget)


def read_through(scheduler, sequence):
    """Computes a sequence's prompt alone and drops it. Returns how many of its tokens were cached."""
    scheduler.add(sequence)
    while not scheduler.schedule({})[0].num_sampled:
        pass
    scheduler.remove(sequence)
    return sequence.num_cached


def added(scheduler, *prompts):
    sequences = [Sequence(index, list(prompt)) for index, prompt in enumerate(prompts)]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def spans(chunks):
    return [(chunk.sequence_id, chunk.start, len(chunk.tokens)) for chunk in chunks]


def test_a_long_prompt_is_chunked_and_running_streams_go_first():
    scheduler = make(num_blocks=20, max_sequences=8, token_budget=40)
    short, _ = added(scheduler, range(10), range(100, 200))
    steps = []
    for _ in range(3):
        steps.append(spans(scheduler.schedule({})))
        short.tokens.append(0)
    assert steps == [[(0, 0, 10), (1, 0, 30)], [(0, 10, 1), (1, 30, 39)], [(0, 11, 1), (1, 69, 31)]]


@pytest.mark.parametrize("budget", [1000, 20])
def test_requests_that_arrive_together_compute_their_prefix_once(budget):
    scheduler = make(num_blocks=20, max_sequences=8, token_budget=budget)
    sequences = added(scheduler, *([*range(64), own, own] for own in range(100, 104)))
    computed = 0
    while chunks := scheduler.schedule({}):
        for chunk in chunks:
            computed += len(chunk.tokens)
            if chunk.num_sampled:
                scheduler.remove(sequences[chunk.sequence_id])
    assert computed == 64 + 4 * 2
    assert [sequence.num_cached for sequence in sequences] == [0, 64, 64, 64]


def test_a_block_is_reused_only_after_the_same_start_and_never_for_the_last_token():
    scheduler = make(num_blocks=20, max_sequences=8, token_budget=1000)
    a, b = [1] * BLOCK_SIZE, [2] * BLOCK_SIZE
    sequences = added(scheduler, a + b, [*b, *b, 0], a + b)
    scheduler.schedule({})
    assert [sequence.num_cached for sequence in sequences] == [0, 0, BLOCK_SIZE]


def test_the_youngest_is_preempted_and_comes_back_first():
    scheduler = make(num_blocks=2, max_sequences=8, token_budget=100)
    old, young, _ = added(scheduler, [1] * 16, [2] * 16, [3])
    scheduler.schedule({})
    old.tokens.append(0)
    young.tokens.append(0)
    assert spans(scheduler.schedule({})) == [(0, 16, 1)]
    assert scheduler.stats().preemptions == 1
    scheduler.remove(old)
    assert spans(scheduler.schedule({})) == [(1, 0, 17)]


@pytest.mark.parametrize(("blocks", "seats"), [(4, 8), (20, 2)])
def test_a_lower_priority_number_takes_the_room_of_the_last_that_runs(blocks, seats):
    scheduler = make(blocks, seats, token_budget=100)
    bulk = [Sequence(number, [number] * 20, priority=5) for number in range(3)]
    for sequence in bulk:
        scheduler.add(sequence)
    assert spans(scheduler.schedule({})) == [(0, 0, 20), (1, 0, 20)]
    for sequence in bulk[:2]:
        sequence.tokens.append(0)
    scheduler.add(chat := Sequence(9, [9] * 20))
    assert spans(scheduler.schedule({})) == [(9, 0, 20), (0, 20, 1)]
    scheduler.remove(chat)
    bulk[0].tokens.append(0)
    assert [chunk.sequence_id for chunk in scheduler.schedule({})] == [0, 1]


def test_a_lower_priority_number_gets_the_budget_before_a_long_prompt_that_runs():
    scheduler = make(num_blocks=20, max_sequences=8, token_budget=30)
    scheduler.add(Sequence(0, [1] * 200, priority=1))
    scheduler.schedule({})
    scheduler.add(Sequence(1, [2] * 10))
    assert spans(scheduler.schedule({})) == [(1, 0, 10), (0, 30, 20)]


def test_an_urgent_long_prompt_does_not_stall_streams():
    scheduler = make(num_blocks=40, max_sequences=8, token_budget=30)
    (stream,) = added(scheduler, [1] * 5)
    scheduler.schedule({})
    stream.tokens.append(0)
    scheduler.add(Sequence(1, [2] * 200, priority=-1))
    assert spans(scheduler.schedule({})) == [(1, 0, 29), (0, 5, 1)]


@pytest.mark.parametrize(("blocks", "budget", "expected"), [(9, 99, [7, 8, 9]), (9, 3, [7]), (3, 99, [])])
def test_a_draft_takes_no_block_and_no_budget_that_another_needs(blocks, budget, expected):
    scheduler = make(blocks, 8, budget)
    first, second = added(scheduler, [1] * 15, [2] * 16)
    while second.num_computed < 16:
        first.paused = first.num_computed == 15
        scheduler.schedule({})
    first.tokens.append(0)
    second.tokens.append(0)
    first.paused = False
    assert [chunk.drafts for chunk in scheduler.schedule({0: [7, 8, 9]})] == [expected, []]
    assert scheduler.stats().preemptions == 0


def test_only_the_same_salt_shares_a_prefix():
    scheduler = make(num_blocks=20, max_sequences=8, token_budget=1000)
    sequences = [Sequence(number, [1] * 33, salt=salt) for number, salt in enumerate(["", "a", "b", "a", ""])]
    for sequence in sequences:
        scheduler.add(sequence)
    scheduler.schedule({})
    assert [sequence.num_cached for sequence in sequences] == [0, 0, 0, 32, 32]


def test_eviction_takes_the_longest_unused_and_the_ends_of_sequences_first():
    pool = BlockPool(3)
    first, second = pool.take(2), pool.take(1)
    for block, name in zip(first + second, [b"start", b"end", b"other"], strict=True):
        pool.publish(block, name)
    pool.release(first)
    pool.release(second)
    assert pool.take(1) == first[1:]
    assert pool.by_hash == {b"start": first[0], b"other": second[0]}
    assert not pool.can_take(2, shared=second)
    assert pool.num_free == 2


def test_a_rejected_draft_gives_its_block_back():
    scheduler = make(num_blocks=2, max_sequences=1, token_budget=99)
    (sequence,) = added(scheduler, [1] * 14)
    assert scheduler.schedule({0: [7, 8, 9]})[0].drafts == [7, 8, 9]
    assert scheduler.stats().cache_usage == 1
    sequence.tokens += [7, 0]
    scheduler.confirm(sequence)
    assert (sequence.num_computed, scheduler.stats().cache_usage) == (15, 0.5)


def test_a_prefix_hit_needs_only_the_last_window_in_a_windowed_group():
    # The windowed pool keeps the last 96 tokens at most, and the other keeps all.
    scheduler, text = make([40, 6], 1, token_budget=16, windows=(0, 32)), list(range(320))
    assert read_through(scheduler, Sequence(0, text[:])) == 0
    assert read_through(scheduler, Sequence(1, [*text, 0])) == 320
    assert read_through(scheduler, Sequence(2, [*text[:290], 0])) == 288
    assert read_through(scheduler, Sequence(3, [*text[:100], 0])) == 0


def test_a_prefix_hit_is_a_length_that_every_group_can_resume_at():
    scheduler, text = make([40, 40], 1, token_budget=16, windows=(0, 32)), list(range(320))
    read_through(scheduler, first := Sequence(0, text[:]))
    full, windowed = (group.pool.by_hash for group in scheduler._cache._groups)
    del full[first.hashes[15]], windowed[first.hashes[13]]
    assert read_through(scheduler, Sequence(1, [*text, 0])) == 13 * BLOCK_SIZE


@pytest.mark.parametrize("windows", [(0,), (0, 20), (5,), (33, 0, 16)], ids=str)
@pytest.mark.parametrize("seed", range(20))
def test_random_traffic_always_reads_its_own_tokens_and_leaks_nothing(seed, windows):
    rng = random.Random(f"{seed}{windows}")
    max_sequences, budget = rng.randint(1, 8), rng.choice([1, 7, 32, 200])
    smallest = cache_plan(windows, budget).for_one_sequence(128)
    scheduler = make(
        [group.num_blocks + rng.randint(0, 8) for group in smallest.groups], max_sequences, budget, windows
    )
    stems = [[rng.randrange(3) for _ in range(80)] for _ in range(3)]
    cache, live, arrivals = {}, {}, list(range(20))

    def slot(chunk, group, position):
        block = chunk.blocks[group][position // BLOCK_SIZE]
        assert block >= 0
        return group, block, position % BLOCK_SIZE

    def text_of(chunk):
        return bytes(live[chunk.sequence_id].tokens[: chunk.start] + chunk.tokens)

    for _ in range(20_000):
        while arrivals and rng.random() < 0.3:
            prompt = rng.choice(stems)[: rng.randint(1, 80)]
            sequence = Sequence(
                arrivals.pop(),
                prompt,
                rng.choice([0, 0, 1, 2]),
                rng.choice("aaabc"),
                limit=len(prompt) + rng.randint(1, 48),
            )
            sequence.to_score = range(rng.choice([0, 0, len(prompt) - 1]))
            live[sequence.id] = sequence
            scheduler.add(sequence)
        if live and rng.random() < 0.01:
            scheduler.remove(live.pop(rng.choice(list(live))))
        for sequence in live.values():
            sequence.paused = rng.random() < 0.05
        drafts = {
            each.id: rng.choices(range(3), k=min(rng.choice([0, 0, 2, 20]), each.limit - len(each.tokens) - 1))
            for each in live.values()
        }
        chunks = scheduler.schedule(drafts)
        assert chunks or not live or any(sequence.paused for sequence in live.values())
        assert not any(live[chunk.sequence_id].paused for chunk in chunks)
        assert len(chunks) <= max_sequences
        assert sum(len(chunk.tokens) for chunk in chunks) <= budget
        if rng.random() < 0.002:
            scheduler.restart()
            continue
        for group, window in enumerate(windows):
            for chunk in chunks:
                text = text_of(chunk)
                cache |= {slot(chunk, group, at): text[: at + 1] for at in range(chunk.start, len(text))}
            for chunk in chunks:
                text, first = text_of(chunk), max(chunk.start + 1 - window, 0) if window else 0
                assert all(cache[slot(chunk, group, at)] == text[: at + 1] for at in range(first, len(text)))
        for chunk in chunks:
            sequence = live[chunk.sequence_id]
            assert list(chunk.scored) == [at for at in sequence.to_score if at < chunk.start + len(chunk.tokens)]
            assert all(at >= chunk.start for at in chunk.scored)
            sequence.to_score = sequence.to_score[len(chunk.scored) :]
            if chunk.num_sampled:
                assert not sequence.to_score
                sequence.tokens += [*chunk.drafts[: rng.randint(0, len(chunk.drafts))], rng.randrange(3)]
                if chunk.drafts:
                    scheduler.confirm(sequence)
                if len(sequence.tokens) == sequence.limit:
                    scheduler.remove(live.pop(sequence.id))
        if not live and not arrivals:
            break
    assert not live
    assert scheduler.stats().cache_usage == 0
