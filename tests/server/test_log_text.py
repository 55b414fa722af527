"""No name or error starts a line of its own in a log or a report."""

import re
import shutil
import subprocess
import sys

from tests.support.server import manifest

FORGED = "a\nFORGED\r\x1b[2J\u2028\x85b"
ESCAPED = r"a\nFORGED\r\x1b[2J\u2028\x85b"


def output_of(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, timeout=90, check=False)
    return (result.stdout + result.stderr).decode()


def test_messages_warnings_and_tracebacks_are_escaped_whatever_handler_writes_them():
    script = f"""
import logging, warnings
from hotseat_server.terminal.console import set_up_logging
set_up_logging("info")
library = logging.getLogger("library")
library.propagate = False
library.addHandler(logging.StreamHandler())
library.warning("Library %s", {FORGED!r})
warnings.warn({FORGED!r})
try:
    raise ValueError({FORGED!r})
except ValueError:
    logging.getLogger("hotseat_server").exception("Naïve %s", {FORGED!r})
"""
    library, warning, error, *traceback = output_of("-c", script).splitlines()
    assert (library, ESCAPED in warning, error.endswith(f"ERROR Naïve {ESCAPED}")) == (f"Library {ESCAPED}", True, True)
    assert (traceback[0], traceback[-2]) == ("  | Traceback (most recent call last):", "  | ValueError: a")
    assert traceback[-1] == r"  | FORGED\r\x1b[2J\u2028\x85b"


def test_a_models_path_and_alias_stay_text_in_the_log_of_the_server_and_its_workers(empty, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / FORGED)
    (folder / "generation_config.json").write_text('{"temperature": -1}')
    assert empty.http.post("/v1/model/load", json={"model": str(folder), "served_model_name": FORGED}).is_success
    assert empty.complete(model=FORGED).is_success
    assert f"{ESCAPED}/generation_config.json is ignored" in empty.log
    for text in (empty.log, empty.http.get("/metrics").text):
        assert not re.search("(?m)^FORGED", text)
    assert "\x1b" not in empty.log
    assert empty.metric("vllm:request_success_total", model_name=FORGED) == 1


def test_the_commands_own_messages_are_escaped(tmp_path):
    path = tmp_path / f"{FORGED}.yaml"
    assert ESCAPED in output_of(
        "-m", "hotseat_server", "batch", "-i", path, "-o", "-", "--server", "http://127.0.0.1:1"
    )
    path.write_text(manifest("org/model"))
    assert ESCAPED in output_of("-m", "hotseat_server", "check", "--offline", path)
