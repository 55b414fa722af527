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
        asyncio.run(log_throughput(lambda: readings.pop(0), lambda: enabled, seconds=0.001))
    assert ["25% cached" in message for message in caplog.messages] == [True] * lines


def test_flags_become_the_manifests_fields_and_only_those_given():
    line = "serve m --served-model-name a b --max-model-len 64 --drain-timeout 2m"
    line += " --kv-cache-memory-bytes 1Ki --disable-log-stats"
    assert given_settings(make_parser().parse_args(line.split())) == {
        "model": {"aliases": ["a", "b"], "maxModelLen": 64},
        "engine": {"kvCacheMemoryBytes": 1024},
        "rollout": {"drainTimeout": 120},
        "server": {"disableLogStats": True},
    }
