import asyncio
import io
import logging

import pytest
from rich.console import Console

from hotseat_engine.api.request import Stats
from hotseat_server.cli.arguments import make_parser
from hotseat_server.terminal.console import ProgressDisplay, log_throughput
from hotseat_server.terminal.flags import given_settings
from hotseat_spec.server_status import Progress


def test_a_terminal_gets_a_bar():
    screen = io.StringIO()
    show = ProgressDisplay(Console(file=screen, force_terminal=True, width=100, _environ={"TERM": "xterm"}))
    show(Progress(step="Downloading", done_bytes=2**29, total_bytes=2**30))
    show(None)
    assert "Downloading" in screen.getvalue()
    assert "0.5/1.0 GiB" in screen.getvalue()


@pytest.mark.parametrize(("enabled", "lines"), [(True, 1), (False, 0)])
def test_throughput_is_logged_only_for_intervals_with_work(caplog, enabled, lines):
    readings = [Stats(), Stats(), Stats(prompt_tokens=8, cached_tokens=2), Stats(prompt_tokens=8, cached_tokens=2)]
    caplog.set_level(logging.INFO)
    with pytest.raises(IndexError):
        asyncio.run(log_throughput(lambda: {"": readings.pop(0)}, lambda: enabled, seconds=0.001))
    assert ["25% cached" in message for message in caplog.messages] == [True] * lines


def test_each_model_that_loads_has_its_own_bar_until_it_is_done():
    screen = io.StringIO()
    show = ProgressDisplay(Console(file=screen, force_terminal=True, width=100, _environ={"TERM": "xterm"}))
    show(Progress(step="Downloading", done_bytes=2**29, total_bytes=2**30), "[/a]")
    show(Progress(step="Loading", done_bytes=0, total_bytes=2**31), "b")
    assert "Downloading [/a]" in screen.getvalue()
    show(None, "[/a]")
    seen = len(screen.getvalue())
    show(Progress(step="Loading", done_bytes=2**30, total_bytes=2**31), "b")
    show(None, "b")
    assert [text in screen.getvalue()[seen:] for text in ("Loading b", "1.0/2.0 GiB", "[/a]")] == [True, True, False]


def test_among_several_models_each_that_had_work_logs_its_own_throughput(caplog):
    readings = [{"a": Stats(), "b": Stats(prompt_tokens=5)}]
    readings.append({"a": Stats(prompt_tokens=8), "b": Stats(prompt_tokens=5), "c": Stats(running=1)})
    caplog.set_level(logging.INFO)
    with pytest.raises(IndexError):
        asyncio.run(log_throughput(lambda: readings.pop(0), lambda: True, seconds=0.001))
    assert [message.split(":")[0] for message in caplog.messages] == ["Throughput of a", "Throughput of c"]


def test_flags_become_the_manifests_fields_and_only_those_given():
    line = "serve m --served-model-name a b --max-model-len 64 --drain-timeout 2m"
    line += " --kv-cache-memory-bytes 1Ki --disable-log-stats"
    assert given_settings(make_parser().parse_args(line.split())) == {
        "model": {"aliases": ["a", "b"], "maxModelLen": 64},
        "engine": {"kvCacheMemoryBytes": 1024},
        "rollout": {"drainTimeout": 120},
        "server": {"disableLogStats": True},
    }
