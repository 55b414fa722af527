"""A real server whose processes are stopped, one at a time and all together."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

from tests.support.server import Server, is_gone, manifest, wait_for

SHARDED = {"tensorParallelSize": 2, "device": "cpu"}


@contextmanager
def stopped(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def test_a_stopped_rank_is_replaced_a_suspended_server_is_not_and_a_killed_one_leaves_nothing(tmp_path, tiny):
    (path := tmp_path / "chat.yaml").write_text(manifest(tiny, engine=SHARDED))
    with Server(tmp_path, "-f", path) as server, ThreadPoolExecutor() as threads:
        server.settled()
        standby, http = server.standby(), psutil.Process(server.process.pid)
        ranks = standby.children(recursive=True)
        server.settled(server.edit(path, manifest(tiny, engine=SHARDED, server={"stepTimeout": "5s"})))
        assert standby.children(recursive=True) == ranks

        with stopped(standby, *ranks):
            answer = threads.submit(server.complete)
            wait_for(lambda: server.metric("vllm:num_requests_waiting") == 1)
            with stopped(http):
                time.sleep(6)
        assert (answer.result().status_code, standby.children(recursive=True)) == (200, ranks)

        with stopped(standby, ranks[1]):
            assert server.complete().status_code == 200
            assert not any(rank.is_running() for rank in ranks)
        assert "A process was stopped, as by SIGSTOP. The engine had work and finished no step in 5 s" in server.log
        assert "Traceback" not in server.log

        left = http.children(recursive=True)
        with stopped(*left):
            server.process.kill()
            wait_for(lambda: all(map(is_gone, left)), 30)


def test_a_standby_that_is_killed_before_it_forks_is_replaced_and_a_stopped_one_delays_no_exit(tmp_path, tiny):
    with Server(tmp_path, tiny) as server:
        server.wait_until(lambda status: status["phase"] == "Preparing")
        server.standby().kill()
        assert server.settled()["error"] is None
        left = psutil.Process(server.process.pid).children(recursive=True)
        with stopped(*left):
            server.process.terminate()
            assert server.process.wait(30) == 0
            wait_for(lambda: all(map(is_gone, left)), 30)
