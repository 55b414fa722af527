"""The command `hotseat-router`."""

import argparse
import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import sys
from pathlib import Path

import uvloop

from hotseat_router.listener import listen
from hotseat_router.router import Setup, run
from hotseat_spec.logs import escape_logs

logger = logging.getLogger(__name__)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hotseat-router", description="Sends each request to the best replica of a ModelServer."
    )
    add = parser.add_argument
    add("--routes", type=Path, required=True, metavar="FILE", help="The pods and models, as JSON. Edits apply at once.")
    add("--initial-routes", type=Path, metavar="FILE", help="Counts until --routes first has something in it.")
    add(
        "--api-keys-dir",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="Each line of each file in it is an API key. May be given several times.",
    )
    add("--host", default="127.0.0.1", help="The address to listen on, or :: for all. Default: %(default)s.")
    add("--port", type=_port, default=8000, help="The API's port. Default: %(default)s.")
    add("--status-port", type=_port, default=8001, help="The port for probes and metrics. Default: %(default)s.")
    return parser


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)


def main() -> None:
    arguments = make_parser().parse_args()
    escape_logs()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    setup = Setup(
        routes=arguments.routes,
        initial_routes=arguments.initial_routes,
        key_folders=arguments.api_keys_dir,
        api_socket=_listen(arguments.host, arguments.port, "--port"),
        status_socket=_listen(arguments.host, arguments.status_port, "--status-port"),
    )
    ports = setup.api_socket.getsockname()[1], setup.status_socket.getsockname()[1]
    logger.info("The API is on port %d, and the probes are on port %d", *ports)
    # Full garbage collections then leave out all that was imported.
    gc.freeze()
    uvloop.run(_run_until_signal(setup))


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return listen(host, port)
    except OSError as error:
        sys.exit(f"hotseat-router: Cannot listen on {host} with {flag} {port}: {error.strerror}.")


async def _run_until_signal(setup: Setup) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    await run(setup, signals)
