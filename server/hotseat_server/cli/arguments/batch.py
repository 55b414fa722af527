"""The arguments of `hotseat batch`."""

import argparse
from pathlib import Path
from typing import Annotated

from pydantic import Field

from hotseat_server.cli.arguments import common
from hotseat_server.terminal import flags
from hotseat_spec.base import Seconds

SERVER_CONCURRENCY = 256


def add_arguments(batch: argparse.ArgumentParser) -> None:
    batch.usage = "hotseat batch -i IN -o OUT (--model MODEL | -f FILE | --server URL) [flags]"
    batch.description = (
        "Run an OpenAI batch file of chats, responses, completions, embeddings or reranking. The exit code is 0 if all "
        "succeeded, 3 if all have a result and some failed, and anything else if the batch is not complete."
    )
    batch.add_argument(
        "-i", "--input-file", required=True, metavar="IN", help="The requests: a path, - or an http(s) URL to GET."
    )
    batch.add_argument(
        "-o", "--output-file", required=True, metavar="OUT", help="The results: a path, - or an http(s) URL to PUT."
    )
    existing = batch.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="Keep the results that OUT has, and do the rest.")
    existing.add_argument("--overwrite", action="store_true", help="Discard the results that OUT has.")
    what = batch.add_mutually_exclusive_group(required=True)
    what.add_argument("model", nargs="?", metavar="MODEL", help="A Hugging Face model id, or a folder.")
    what.add_argument("--model", dest="named_model", metavar="MODEL", help="The same.")
    what.add_argument("-f", "--file", type=Path, help="A ModelServer manifest, whose models are loaded.")
    what.add_argument("--server", metavar="URL", help="Load no model, and send the requests to this server.")
    batch.add_argument("--api-key", metavar="KEY", help="The key for --server. Or set HOTSEAT_API_KEY.")
    batch.add_argument(
        "--max-concurrency",
        type=flags.checked(Annotated[int, Field(ge=1, le=4096)]),
        metavar="COUNT",
        help=f"The most requests in flight. Default: twice --max-num-seqs, or {SERVER_CONCURRENCY} with --server.",
    )
    batch.add_argument(
        "--retry-timeout",
        type=flags.checked(Seconds),
        default=300,
        metavar="TIME",
        help="Stop once requests have been retried for this long and none was answered. Default: 300.",
    )
    batch.add_argument(
        "--request-timeout",
        type=flags.checked(Seconds),
        default=3600,
        metavar="TIME",
        help="Send a request again if --server is silent on it for this long. 0 means never. Default: 3600.",
    )
    batch.add_argument(
        "--state-dir",
        type=Path,
        metavar="FOLDER",
        help="Where results for a URL are kept until they are uploaded. Default: ~/.local/state/hotseat.",
    )
    batch.add_argument(
        "--enable-log-requests", action="store_true", help="Log a line for each request, as --log-prompts also does."
    )
    batch.add_argument("--enable-metrics", action="store_true", help="Serve /metrics while the batch runs.")
    batch.add_argument(
        "--url",
        "--host",
        dest="host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help="The address to serve it on, or :: for all. Default: 127.0.0.1.",
    )
    batch.add_argument("--port", type=flags.PORT, default=8000, help="Its port, or 0 for any free one. Default: 8000.")
    common.add_loading(batch)
    flags.add_settings(batch)
    common.add_compatibility(batch)
