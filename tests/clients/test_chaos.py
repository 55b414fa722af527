"""Each of a server's processes is stopped, killed and starved under load, in a seeded order and at seeded moments."""

import asyncio
import itertools
import json
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import aiohttp
import psutil
import pytest

from tests.clients.mixed_requests import Outcome, make_request, send, send_all
from tests.support.server import Server, is_gone, manifest, wait_for

SEED = int(os.environ.get("CHAOS_SEED", "1"))
CLIENTS, STEP_TIMEOUT, HOLD_TIMEOUT, FAULT_SECONDS = 8, 4, 20, 2
# At worst a request is held, waits for a frozen engine, and does both again in its second run.
DEADLINE = 2 * (HOLD_TIMEOUT + STEP_TIMEOUT) + 10


def stop(process):
    process.suspend()


def kill(process):
    process.kill()


def starve_of_cpu(process):
    """It runs for a twentieth of the time, as under a small CPU quota."""
    for _ in range(5 * FAULT_SECONDS):
        process.suspend()
        time.sleep(0.19)
        process.resume()
        time.sleep(0.01)


def starve_of_descriptors(process):
    soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, hard))
    time.sleep(FAULT_SECONDS)
    process.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))


ROLES = ("HTTP", "standby", "prepare", "engine", "rank", "grammar")
FAULTS = (stop, kill, starve_of_cpu, starve_of_descriptors)


class Rig:
    """A sharded server that is started again when it is killed, as a kubelet would."""

    def __init__(self, folder, model, stack):
        self._folder, self._model, self._stack = folder, model, stack
        self._path, self._numbers = folder / "chat.yaml", itertools.count()
        self.seen = set()
        self.write_new_revision()
        self.start()

    def start(self):
        self.server = self._stack.enter_context(Server(self._folder, "-f", self._path, "--disable-log-requests"))
        self.http = psutil.Process(self.server.process.pid)
        self.wait_until_whole()

    def write_new_revision(self):
        text = manifest(
            self._model,
            engine={"tensorParallelSize": 2, "cpuThreads": 2, "device": "cpu", "kvCacheMemoryBytes": "4Mi"},
            server={"stepTimeout": STEP_TIMEOUT},
            rollout={"holdTimeout": HOLD_TIMEOUT, "nonce": str(next(self._numbers))},
        )
        self._path.write_text(text)

    def processes(self):
        found = {each for each in self.http.children(recursive=True) if not is_gone(each)}
        self.seen |= found
        return found

    def wait_until_whole(self):
        """Until one engine and its rank serve, and no process is frozen or left over."""

        def is_whole():
            self.processes()
            alive = [each for each in self.seen if not is_gone(each)]
            with suppress(psutil.NoSuchProcess):
                # A standby that was killed is replaced only when the next fork needs it.
                runs = len(alive) <= 3 and all(each.status() != psutil.STATUS_STOPPED for each in alive)
                return runs and self.server.status()["phase"] == "Serving" and self.server.complete().is_success

        wait_for(is_whole)

    def strike(self, role, fault, threads):
        """Returns when the server has recovered with no one's help, unless it is the HTTP process that is struck."""
        before, deaths = self.processes(), self.server.metric("hotseat_engine_deaths_total")
        attempt, victim = self.server.status()["attempt"], self._find(role, before, threads)
        if role == "standby":
            self.write_new_revision()
        with suppress(psutil.NoSuchProcess):
            fault(victim)
        if role == "HTTP" and fault is kill:
            return
        if role == "HTTP" and fault is stop:
            time.sleep(STEP_TIMEOUT + 1)
            victim.resume()
        if role in ("standby", "prepare"):
            self.server.settled(attempt + 1)
        self.wait_until_whole()
        if role not in ("engine", "rank"):
            assert self.server.metric("hotseat_engine_deaths_total") == deaths

    def _find(self, role, before, threads):
        def new_child_of(parent):
            deadline = time.monotonic() + 30
            while not (new := set(parent.children()) - before):
                assert time.monotonic() < deadline, f"no {role} process started"
            self.seen |= new
            return new.pop()

        if role == "HTTP":
            return self.http
        if role == "grammar":
            self.grammar = threads.submit(self.server.complete, guided_regex=f"a{{1,{next(self._numbers) + 1}}}")
            child = new_child_of(self.http)
            # Between fork and exec the child is still a part of the HTTP process, whose event loop waits for it.
            with suppress(psutil.NoSuchProcess):
                while child.cmdline() == self.http.cmdline():
                    pass
            return child
        standby = self.server.standby()
        if role == "prepare":
            self.write_new_revision()
            return new_child_of(standby)
        # An engine outlives its standby, and is then no descendant of the server's.
        alive = {each for each in self.seen if not is_gone(each)} - {standby}
        (rank,) = (each for each in alive if each.parent() in alive)
        return {"standby": standby, "engine": rank.parent(), "rank": rank}[role]


async def send_until(is_done, url, requests, rng):
    """Each request that was sent, with its outcome and its seconds."""
    results = []

    async def client():
        async with aiohttp.ClientSession(url, headers={"Content-Type": "application/json"}) as session:
            while not is_done():
                place, start = rng.randrange(len(requests)), time.monotonic()
                try:
                    outcome = await asyncio.wait_for(send(session, requests[place]), DEADLINE)
                except TimeoutError:
                    outcome = Outcome("hung")
                except aiohttp.ClientError as error:
                    outcome = Outcome("disconnected", errors=[repr(error)])
                results.append((place, outcome, time.monotonic() - start))
                await asyncio.sleep(0.05)

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return results


def ending(outcome, expected):
    if outcome == expected:
        return "whole"
    if outcome.status in (500, 503) and json.loads(outcome.errors[0]):
        return "error"
    if outcome.status == 200 and outcome.errors and isinstance(outcome.errors[0], dict):
        # A stream has an error event, and what came before it is right.
        return "error" if all(expected.texts[i].startswith(text) for i, text in outcome.texts.items()) else "wrong"
    return "wrong" if outcome.status == 200 else outcome.status


@pytest.mark.timeout(900)
def test_every_request_ends_whole_or_with_an_error(tmp_path, tiny):
    rng = random.Random(SEED)
    requests = [each for each in (make_request(rng) for _ in range(80)) if each.kind == "good"]
    rounds = list(itertools.product(ROLES, FAULTS))
    rng.shuffle(rounds)
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        rig, totals = Rig(tmp_path, tiny, stack), Counter()
        expected = asyncio.run(send_all(rig.server.url, requests, 1))
        assert [each for each in expected if each.status != 200 or each.errors] == []
        for role, fault in rounds:
            name, delay = f"{role}: {fault.__name__}", rng.uniform(0.2, 0.6)
            struck = threads.submit(lambda r=role, f=fault, d=delay: (time.sleep(d), rig.strike(r, f, threads)))
            results = asyncio.run(send_until(struck.done, rig.server.url, requests, random.Random(name)))
            struck.result()
            endings = Counter(ending(outcome, expected[place]) for place, outcome, _ in results)
            print(f"{name}: {dict(endings)}, the slowest in {max(seconds for *_, seconds in results):.1f} s")
            totals += endings

            allowed = {"whole"}
            if role in ("engine", "rank"):
                allowed.add("error")
            if role == "HTTP" and fault in (kill, starve_of_descriptors):
                allowed.add("disconnected" if fault is kill else "error")
            assert [each for each in results if ending(each[1], expected[each[0]]) not in allowed] == [], name
            if role == "grammar":
                answer = rig.grammar.result(DEADLINE)
                assert answer.is_success or "guided_regex" in answer.json()["error"]["message"], name
            if role == "HTTP" and fault is kill:
                wait_for(lambda: all(map(is_gone, rig.seen)), 30)
                rig.start()
                # This fills the cache of grammars again, so that a later round strikes only its own compiler.
                asyncio.run(send_all(rig.server.url, requests, 1))
        # Or the load was too light to test anything.
        assert totals["error"]
        assert totals["whole"] > 10 * len(rounds)
        assert asyncio.run(send_all(rig.server.url, requests, CLIENTS)) == expected
