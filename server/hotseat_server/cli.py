"""The `hotseat` command. Slow imports wait until the arguments are known to be good."""

import argparse
import errno
import hashlib
import os
import signal
import socket
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NoReturn

from pydantic import Field

from hotseat_server import flags
from hotseat_spec.base import Bytes
from hotseat_spec.manifest import SpecError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hotseat", description="An LLM server that switches models as it runs.")
    parser.add_argument("--version", action="version", version=f"hotseat {version('hotseat')}")
    serve = parser.add_subparsers(dest="command", required=True).add_parser(
        "serve",
        help="serve a model over HTTP",
        usage="hotseat serve (MODEL | -f FILE) [flags]",
        description="Serve a model over HTTP. With -f, flags override the manifest's fields.",
        allow_abbrev=False,
    )
    what = serve.add_mutually_exclusive_group(required=True)
    what.add_argument("model", nargs="?", metavar="MODEL", help="A Hugging Face model id, or a folder.")
    what.add_argument("-f", "--file", type=Path, help="A ModelServer manifest. Editing it switches the model.")
    what.add_argument("--assignment", type=Path, metavar="FILE", help="In a pod: the operator's file to follow.")
    port = flags.checked(Annotated[int, Field(ge=0, le=65535)])
    serve.add_argument(
        "--host",
        default="127.0.0.1",
        help="The address to listen on, or :: for all of IPv4 and IPv6. Default: 127.0.0.1.",
    )
    serve.add_argument("--port", type=port, default=8000, help="The port, or 0 for any free one. Default: 8000.")
    serve.add_argument(
        "--status-port", type=port, metavar="PORT", help="A second port, for probes, status and metrics."
    )
    serve.add_argument("--initial-assignment", type=Path, metavar="FILE", help="Read if --assignment's file is empty.")
    serve.add_argument(
        "--state-dir",
        type=Path,
        metavar="FOLDER",
        help="Where to note a load, so that one which gets the server killed is not repeated. "
        "With -f the default is under ~/.local/state/hotseat.",
    )
    serve.add_argument(
        "--cache-dir",
        type=Path,
        metavar="FOLDER",
        help="Keep downloads here, within cache.size. Without it, hub models go to the Hugging Face cache, which is "
        "not bounded, and S3 models to ~/.cache/hotseat.",
    )
    serve.add_argument(
        "--api-keys-dir",
        type=Path,
        metavar="FOLDER",
        help="Require an API key. Each line of each file in the folder is one, and changes apply within a second.",
    )
    serve.add_argument("--require-gpu", action="store_true", help="Fail if the device is auto and no GPU is usable.")
    serve.add_argument(
        "--memory-limit", type=flags.checked(Bytes), metavar="SIZE", help="Plan for no more host memory than this."
    )
    flags.add_settings(serve)
    return parser


def main(argv: Sequence[str] | None = None) -> NoReturn:
    # Until the server handles signals there is nothing to drain. As process 1 of a container we would ignore them.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    arguments = make_parser().parse_args(argv)
    try:
        sys.exit(0 if _serve(arguments) else 1)
    except SpecError as error:
        sys.exit(f"hotseat: {error}")


def _serve(arguments: argparse.Namespace) -> bool:
    from hotseat_engine.process.launcher import Launcher

    api_socket = _listen(arguments.host, arguments.port, "--port")
    status_socket = None
    if arguments.status_port is not None:
        status_socket = _listen(arguments.host, arguments.status_port, "--status-port")
    # First of all, so that the standby's imports run beside our own.
    launcher = Launcher(
        arguments.require_gpu, arguments.memory_limit, arguments.cache_dir and arguments.cache_dir.absolute()
    )
    try:
        import uvloop

        from hotseat_server import console, follow
        from hotseat_server.serve import serve

        overrides, state = flags.given_settings(arguments), arguments.state_dir
        if arguments.file:
            source = follow.manifest(arguments.file, overrides, has_keys=arguments.api_keys_dir is not None)
            state = state or _default_state(arguments.file, api_socket)
        elif arguments.assignment:
            if overrides:
                raise SpecError("With --assignment, settings come from its file and not from flags.")
            source = follow.assignments(arguments.assignment, arguments.initial_assignment)
        else:
            source = follow.one_model(arguments.model, overrides)
        console.set_up_logging()
        return uvloop.run(serve(launcher, source, api_socket, status_socket, state, arguments.api_keys_dir))
    finally:
        launcher.close()


def _listen(host: str, port: int, flag: str) -> socket.socket:
    # "::" stands for every address, also on a machine with no IPv6.
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            sys.exit(f"hotseat: Port {port} is in use. Stop what listens there, or choose another with {flag}.")
        sys.exit(f"hotseat: Cannot listen on {host}, port {port}: {error.strerror}.")


def _default_state(manifest: Path, listening: socket.socket) -> Path:
    """The same folder each time that this manifest is served on this port."""
    root = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    key = f"{manifest.absolute()}:{listening.getsockname()[1]}"
    return root / "hotseat" / hashlib.sha256(os.fsencode(key)).hexdigest()[:12]
