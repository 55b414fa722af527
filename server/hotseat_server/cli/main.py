"""The `hotseat` command. Slow imports wait until the arguments are known to be good."""

import argparse
import contextlib
import errno
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from hotseat_server.cli.arguments import make_parser
from hotseat_server.http.descriptors import raise_descriptor_limit
from hotseat_spec.logs import escaped
from hotseat_spec.manifest import SpecError

if TYPE_CHECKING:
    from hotseat_engine.process.launcher import Launcher

# The kernel buffers at most this much unsent data for a connection. With its default of megabytes, the server would
# notice late that a client has stopped reading its stream.
_UNSENT_BYTES = 64 << 10
_EXIT_SECONDS = 3
_BACKLOG = 4096
# The kernel keeps a new connection for this long or until it sends something. So a client that is slow to send its
# request takes no descriptor, and is not taken for an idle one by a server that is full.
_DEFER_ACCEPT_SECONDS = 7


def main(argv: Sequence[str] | None = None) -> NoReturn:
    # Process 1 of a container ignores a signal that has no handler, so these handlers cover the start-up. A signal is
    # a server's normal end, so a server exits with 0. Any other command that did so would seem to have succeeded.
    is_server = (sys.argv[1:] if argv is None else list(argv))[:1] == ["serve"]
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: sys.exit(0 if is_server else 128 + number))
    arguments = make_parser().parse_args(argv)
    has_engine = is_server or (arguments.command == "batch" and arguments.server is None)
    if has_engine and _is_worker_rank():
        _become_worker_rank(arguments)
    try:
        if arguments.command == "batch":
            sys.exit(_batch(arguments))
        if arguments.command == "check":
            from hotseat_server.cli.check import run

            run(arguments)
        sys.exit(0 if _serve(arguments) else 1)
    except SpecError as error:
        sys.exit(f"hotseat: {escaped(error)}")


def _is_worker_rank() -> bool:
    """torchrun runs the same command for every rank, and only the first serves HTTP."""
    rank = os.environ.get("RANK", "")
    return "WORLD_SIZE" in os.environ and rank.isdecimal() and int(rank) > 0


def _become_worker_rank(arguments: argparse.Namespace) -> NoReturn:
    from hotseat_engine.loading.sources.cache import WeightCache
    from hotseat_engine.process.environment import Environment

    environment = Environment(WeightCache(arguments.cache_dir).kernels)
    command = [sys.executable, "-P", "-m", "hotseat_engine.execution.worker_rank"]
    os.execve(sys.executable, command, environment.variables)


def _serve(arguments: argparse.Namespace) -> bool:
    raise_descriptor_limit()
    api_socket = _listen(arguments.host, arguments.port, "--port")
    status_socket = None
    if arguments.status_port is not None:
        status_socket = _listen(arguments.host, arguments.status_port, "--status-port")
    launcher = _launch(arguments)
    try:
        import asyncio

        import uvloop

        from hotseat_server.cli.serve import serve
        from hotseat_server.cli.setup import make_setup
        from hotseat_server.terminal import console

        console.set_up_logging(arguments.uvicorn_log_level)
        setup = make_setup(arguments, os.environ, api_socket, status_socket)
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            was_signalled = False
            try:
                was_signalled = runner.run(serve(launcher, setup))
            finally:
                _exit_soon(0 if was_signalled else 1)
                launcher.close()
        return was_signalled
    finally:
        launcher.close()


def _exit_soon(code: int) -> None:
    """Python waits for its tasks and threads before it exits, and a thread that runs a template may never end."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [code])
    timer.daemon = True
    timer.start()


def _batch(arguments: argparse.Namespace) -> int:
    if "://" in arguments.host:
        sys.exit("hotseat: --url is the address to serve metrics on, such as 0.0.0.0. Give a server with --server.")
    metrics_socket = _listen(arguments.host, arguments.port, "--port") if arguments.enable_metrics else None
    # Workers inherit standard output, and NCCL or a model's own code may print there. Only results
    # may go there, so they keep the real descriptor and everything else goes to standard error.
    stdout = os.dup(1)
    os.dup2(2, 1)
    launcher = _launch(arguments) if arguments.server is None else None
    try:
        from hotseat_server.cli.batch import run

        return run(arguments, launcher, metrics_socket, stdout)
    finally:
        if launcher is not None:
            launcher.close()


def _launch(arguments: argparse.Namespace) -> "Launcher":
    """Starts the standby process. Call this early, so that its imports overlap those of this process."""
    from hotseat_engine.process.launcher import Launcher

    return Launcher(arguments.require_gpu, arguments.memory_limit, arguments.cache_dir)


def _listen(host: str, port: int, flag: str) -> socket.socket:
    # "::" stands for every address, also on a machine with no IPv6.
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listening = socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            sys.exit(f"hotseat: Port {port} is in use. Stop what listens there, or choose another with {flag}.")
        sys.exit(f"hotseat: Cannot listen on {host}, port {port}: {error.strerror}.")
    # Sandboxes such as gVisor do not have these options.
    with contextlib.suppress(OSError):
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        if sys.platform == "linux":
            listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _DEFER_ACCEPT_SECONDS)
    return listening
