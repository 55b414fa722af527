"""The commands, and those of their arguments that are not settings of a manifest."""

import argparse
from importlib.metadata import version
from pathlib import Path

from hotseat_server.batch import arguments as batch
from hotseat_server.check import arguments as check
from hotseat_server.terminal import flags
from hotseat_spec.base import Bytes


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hotseat", description="An LLM server that switches models as it runs.")
    parser.add_argument("--version", action="version", version=f"hotseat {version('hotseat')}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_serve(commands)
    _add_batch(commands)
    check.add_arguments(commands.add_parser("check", help="check manifests before applying them", allow_abbrev=False))
    return parser


def _add_serve(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    serve = commands.add_parser(
        "serve",
        help="serve a model over HTTP",
        usage="hotseat serve [MODEL | -f FILE] [flags]",
        description="Serve a model over HTTP. With -f, flags override the manifest's fields.",
        allow_abbrev=False,
    )
    what = serve.add_mutually_exclusive_group()
    what.add_argument("model", nargs="?", metavar="MODEL", help="A Hugging Face model id, or a folder.")
    what.add_argument("--model", dest="named_model", metavar="MODEL", help="The same.")
    what.add_argument("-f", "--file", type=Path, help="A ModelServer manifest. Editing it switches the model.")
    what.add_argument("--assignment", type=Path, metavar="FILE", help="In a pod: the operator's file to follow.")
    serve.add_argument(
        "--host",
        default="127.0.0.1",
        help="The address to listen on, or :: for all of IPv4 and IPv6. Default: 127.0.0.1.",
    )
    serve.add_argument("--port", type=flags.PORT, default=8000, help="The port, or 0 for any free one. Default: 8000.")
    serve.add_argument(
        "--status-port", type=flags.PORT, metavar="PORT", help="A second port, for probes, status and metrics."
    )
    serve.add_argument("--initial-assignment", type=Path, metavar="FILE", help="Read if --assignment's file is empty.")
    serve.add_argument(
        "--state-dir",
        type=Path,
        metavar="FOLDER",
        help="Where to note a load, so that one which gets the server killed is not repeated, and which embedding "
        "model served. With -f the default is under ~/.local/state/hotseat.",
    )
    serve.add_argument(
        "--allow-inline-model-loading",
        action="store_true",
        help="Let a request's `model` switch to any of --models, and back.",
    )
    serve.add_argument(
        "--models",
        action="extend",
        nargs="+",
        default=[],
        metavar="ENTRY",
        help="What requests may switch to: manifests, folders of manifests, or models as for MODEL.",
    )
    _add_loading(serve)
    _add_http(serve)
    flags.add_settings(serve)
    _add_others(serve)


def _add_batch(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    command = commands.add_parser(
        "batch",
        help="run an OpenAI batch file",
        usage="hotseat batch -i IN -o OUT (--model MODEL | -f FILE | --server URL) [flags]",
        description="Run an OpenAI batch file of chats, completions or embeddings. The exit code is 0 if all "
        "succeeded, 3 if all have a result and some failed, and anything else if the batch is not complete.",
        allow_abbrev=False,
    )
    batch.add_arguments(command)
    _add_loading(command)
    flags.add_settings(command)
    _add_others(command)


def _add_loading(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--cache-dir",
        type=Path,
        metavar="FOLDER",
        help="Keep downloads here, within cache.size. Without it, hub models go to the Hugging Face cache, which is "
        "not bounded, and S3 models to ~/.cache/hotseat.",
    )
    command.add_argument("--require-gpu", action="store_true", help="Fail if the device is auto and no GPU is usable.")
    command.add_argument(
        "--memory-limit", type=flags.checked(Bytes), metavar="SIZE", help="Plan for no more host memory than this."
    )
    command.add_argument(
        *flags.ADAPTER_FLAGS,
        dest="adapters",
        action="extend",
        nargs="+",
        default=[],
        type=flags.read_adapter,
        metavar="NAME=PATH",
        help='LoRA adapters and soft prompts for MODEL, each from any source. Also as {"name": NAME, "path": PATH}.',
    )


def _add_http(serve: argparse.ArgumentParser) -> None:
    group = serve.add_argument_group("access")
    group.add_argument(
        "--api-keys",
        "--api-key",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY",
        help="Require one of these keys, which may also have commas between them. HOTSEAT_API_KEYS adds to them.",
    )
    group.add_argument(
        "--api-keys-dir",
        type=Path,
        metavar="FOLDER",
        help="Require an API key. Each line of each file in the folder is one, and changes apply within a second.",
    )
    group.add_argument(
        "--admin-key", metavar="KEY", help="Open the admin routes to this key. Or set HOTSEAT_ADMIN_KEY."
    )
    group.add_argument("--ssl-certfile", type=Path, metavar="FILE", help="Serve HTTPS with this certificate, in PEM.")
    group.add_argument(
        "--ssl-keyfile", type=Path, metavar="FILE", help="Its private key, unless that is in the same file."
    )
    group.add_argument("--ssl-ca-certs", type=Path, metavar="FILE", help="The CAs that clients' certificates are from.")
    group.add_argument(
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        default=0,
        help="Whether clients need a certificate: 0 no, 1 it is checked if they have one, 2 yes. Default: 0.",
    )
    group.add_argument(
        "--middleware",
        action="append",
        default=[],
        metavar="MODULE.NAME",
        help="An ASGI class, or an async function of the request and call_next. It runs before keys are checked.",
    )
    group.add_argument(
        "--uvicorn-log-level",
        choices=("critical", "error", "warning", "info", "debug", "trace"),
        default="warning",
        help="How much the HTTP library logs. Default: warning.",
    )


def _add_others(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("from other servers' command lines")
    group.add_argument("--tokenizer-mode", metavar="MODE", help="Accepted. The fast tokenizer is always used.")
    group.add_argument(
        *flags.ALWAYS_ON, action=_Note, nargs=0, dest="needless", default=[], help="Accepted, with a notice."
    )


class _Note(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, values: object, flag: str | None = None) -> None:
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), flag])
