"""The arguments of `hotseat serve`."""

import argparse
from pathlib import Path

from hotseat_server.cli.arguments import common
from hotseat_server.terminal import flags


def add_arguments(serve: argparse.ArgumentParser) -> None:
    serve.usage = "hotseat serve [MODEL | -f FILE] [flags]"
    serve.description = "Serve a model over HTTP. With -f, flags override the manifest's fields."
    what = serve.add_mutually_exclusive_group()
    what.add_argument("model", nargs="?", metavar="MODEL", help="A Hugging Face model id, or a folder.")
    what.add_argument("--model", dest="named_model", metavar="MODEL", help="The same.")
    what.add_argument("-f", "--file", type=Path, help="A ModelServer manifest. Editing it switches its models.")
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
        help="Let a request's `model` load any of --models.",
    )
    serve.add_argument(
        "--models",
        action="extend",
        nargs="+",
        default=[],
        metavar="ENTRY",
        help="What requests may name: manifests, folders of manifests, or models as for MODEL.",
    )
    common.add_loading(serve)
    _add_access(serve)
    flags.add_settings(serve)
    common.add_compatibility(serve)


def _add_access(serve: argparse.ArgumentParser) -> None:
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
