"""Good, bad and abandoned requests, many at once, leave nothing behind and do not change each other's text."""

import asyncio
import random
import re
from collections import Counter
from pathlib import Path

from tests.clients.mixed_requests import make_request, send_all
from tests.support.server import Server, wait_for

SEED, WARM_UP, REQUESTS, CONNECTIONS = 1, 2000, 2000, 200
SENT_ALONE = 500
# About 2 KiB for each request, since the bounded caches of connections and JSON strings are still filling.
MAX_GROWTH = 4 << 20
# Too small for 200 requests, so that they wait, preempt and evict, and the warm-up touches all of it.
LIMITS = ("--kv-cache-memory-bytes", "2Mi", "--max-num-seqs", 64, "--cpu-threads", 1)


def wait_until_idle(server):
    gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    wait_for(lambda: not any(map(server.metric, (*gauges, "hotseat_held_requests"))), seconds=10)


def memory(pid):
    """PSS without mapped files, whose share changes whenever another process loads the same libraries."""
    sizes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text())
    assert sizes
    return sum(map(int, sizes)) << 10


def test_soak(tmp_path, tiny):
    rng = random.Random(SEED)
    requests = [make_request(rng) for _ in range(WARM_UP + REQUESTS)]
    with Server(tmp_path, tiny, *LIMITS, "--disable-log-requests") as server:
        server.settled()
        (engine,) = server.workers()
        processes = {"HTTP": server.process.pid, "engine": engine.pid}

        def run(part):
            outcomes = asyncio.run(send_all(server.url, part, CONNECTIONS))
            wait_until_idle(server)
            return outcomes, {name: memory(pid) for name, pid in processes.items()}

        first, before = run(requests[:WARM_UP])
        rest, after = run(requests[WARM_UP:])
        results = list(zip(requests, first + rest, strict=True))
        counts = Counter((request.kind, outcome.status) for request, outcome in results[WARM_UP:])
        preemptions = server.metric("vllm:num_preemptions_total")
        print(dict(counts), f"with {preemptions:.0f} preemptions")
        for name in processes:
            print(f"PSS of {name}: {before[name] / 2**20:.1f} MiB, then {after[name] / 2**20:.1f} MiB")

        good = [(request, outcome) for request, outcome in results if request.kind == "good"]
        assert [each for each in good if each[1].status != 200 or each[1].errors] == []
        assert [each for each in results if each[0].kind == "bad" and each[1].status != 400] == []
        assert [each for each in results if each[0].kind == "abandoned" and each[1].errors] == []
        # Or the load was too light to test anything.
        assert min(counts["abandoned", "left in the stream"], counts["abandoned", "left while waiting"], preemptions)
        for name in processes:
            assert after[name] - before[name] < MAX_GROWTH, name

        sample = good[-SENT_ALONE:]
        alone = asyncio.run(send_all(server.url, [request for request, _ in sample], 1))
        assert [(*each, again) for each, again in zip(sample, alone, strict=True) if each[1] != again] == []
        assert len({outcome.texts[0] for outcome in alone}) > len(alone) / 2

        assert server.workers() == [engine]
        assert server.metric("hotseat_engine_deaths_total") == 0
        assert "Traceback" not in server.log
