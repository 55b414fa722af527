"""Batch files, `hotseat batch`, and a loopback server that fails as it is told to."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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


@contextmanager
def faulty(answer):
    """`answer` gets the handler, with its `body`, and gives a status, content and headers. None hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (reply := answer(self)) is None:
                return
            status, content, *headers = reply
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | dict(*headers)).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def echo(call):
    return 200, {"choices": [{"text": json.loads(call.body)["prompt"]}]}
