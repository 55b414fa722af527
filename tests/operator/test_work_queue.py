import asyncio
from itertools import pairwise

from hotseat_operator.cluster.work_queue import WorkQueue


def drive(job, scenario, **options):
    async def main():
        queue = WorkQueue(job, **options)
        workers = asyncio.create_task(queue.run(workers=4))
        await asyncio.wait_for(scenario(queue), timeout=10)
        workers.cancel()

    asyncio.run(main())


def test_requests_during_a_run_give_one_more_and_other_keys_do_not_wait():
    starts, release = asyncio.Queue(), asyncio.Event()

    async def job(key):
        starts.put_nowait(key)
        await release.wait()

    async def scenario(queue):
        queue.add("a")
        assert await starts.get() == "a"
        for key in "aaab":
            queue.add(key)
        assert await starts.get() == "b"
        release.set()
        assert await starts.get() == "a"
        await asyncio.sleep(0.05)
        assert starts.empty()

    drive(job, scenario)


def test_failures_back_off_until_a_success(caplog):
    outcomes, times, done = [OSError, OSError, OSError, OSError, 0.0, OSError, None], [], asyncio.Event()

    async def job(_):
        times.append(asyncio.get_running_loop().time())
        outcome = outcomes.pop(0)
        if outcome is OSError:
            raise OSError
        if not outcomes:
            done.set()
        return outcome

    async def scenario(queue):
        queue.add("a")
        await done.wait()

    drive(job, scenario, first_backoff=0.01, max_backoff=0.04)
    assert [record.args[1] for record in caplog.records] == [0.01, 0.02, 0.04, 0.04, 0.01]
    assert [later - earlier for earlier, later in pairwise(times)][2] >= 0.039


def test_request_does_not_wait_for_a_timer():
    starts = asyncio.Queue()

    async def job(key):
        starts.put_nowait(key)
        return 3600

    async def scenario(queue):
        for _ in range(2):
            queue.add("a")
            assert await starts.get() == "a"

    drive(job, scenario)
