"""Batch files, and ways to run `hotseat batch`."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

from hotseat_server.cli.arguments import make_parser
from hotseat_server.cli.batch import run

COMMAND = (sys.executable, "-m", "hotseat_server", "batch")


def request(custom_id, url="/v1/completions", **body):
    usual = {"prompt": f"After {custom_id} comes", "max_tokens": 2, "temperature": 0}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": usual | body}


def jsonl(*lines):
    return "".join(f"{each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)}\n" for each in lines)


def results(content):
    return [json.loads(line) for line in content.decode().splitlines()]


def choices(content):
    return {each["custom_id"]: each["response"]["body"]["choices"] for each in results(content) if not each["error"]}


def in_process(*arguments):
    """The exit code of a batch with --server, without the second that it takes to start Python."""
    return run(make_parser().parse_args(["batch", *map(str, arguments)]), None, None, sys.__stdout__.fileno())


@contextmanager
def started(*arguments, env=(), **streams):
    with subprocess.Popen([*COMMAND, *map(str, arguments)], env=os.environ | dict(env), **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def echo(call):
    return 200, {"choices": [{"text": json.loads(call.body)["prompt"]}]}
