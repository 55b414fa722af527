import asyncio
import time

from hotseat_server.generation import template_threads


def test_work_that_loops_gets_an_error_at_the_deadline_and_gives_its_thread_back(monkeypatch):
    threads = template_threads.TemplateThreads()

    def loop_for_ever():
        while True:
            pass

    async def run():
        with monkeypatch.context() as patch:
            patch.setattr(template_threads, "_DEADLINE_SECONDS", 0.2)
            errors = await asyncio.gather(*(threads.run(loop_for_ever, "") for _ in range(5)), return_exceptions=True)
        return [error.code for error in errors], await threads.run(lambda: "rendered", "")

    assert asyncio.run(run()) == (["template_timeout"] * 5, "rendered")


def test_the_wait_behind_other_work_does_not_count(monkeypatch):
    monkeypatch.setattr(template_threads, "_DEADLINE_SECONDS", 0.5)
    threads = template_threads.TemplateThreads()

    async def run():
        return await asyncio.gather(*(threads.run(lambda: time.sleep(0.01), "") for _ in range(240)))

    assert asyncio.run(run()) == [None] * 240
