"""Reads the command line and the environment, and all the files that they name. A mistake raises SpecError."""

import argparse
import hashlib
import logging
import os
import socket
import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hotseat_engine.api.errors import one_line
from hotseat_server.hosting import follow
from hotseat_server.hosting.catalog import read_catalog
from hotseat_server.hosting.follow import Follow, Overrides
from hotseat_server.http import stack
from hotseat_server.http.access import Keys
from hotseat_server.page.ui_file import check_ui_flag
from hotseat_server.terminal import flags
from hotseat_spec.assignment import Assignment
from hotseat_spec.manifest import SpecError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """What the command line fixes for the life of the process."""

    api_socket: socket.socket
    status_socket: socket.socket | None
    tls: ssl.SSLContext | None
    keys: Keys
    middleware: Sequence[stack.Middleware]
    state: Path | None
    overrides: Overrides
    follow: Follow | None = None
    """Set if a manifest decides the model. `manifest` then tells a client where to edit it."""
    manifest: str | None = None
    is_in_pod: bool = False
    first: Assignment | None = None
    catalog: Mapping[str, Assignment] | None = None
    """The models by name, if requests may choose among them."""


def make_setup(
    arguments: argparse.Namespace, environment: Mapping[str, str], api: socket.socket, status: socket.socket | None
) -> Setup:
    overrides, keys = flags.given_settings(arguments), _keys(arguments, environment)
    if arguments.assignment and overrides:
        raise SpecError("With --assignment, settings come from its file and not from flags.")
    if environment.get("SERVE_KOBOLD_LITE_UI", "").strip().lower() in ("0", "false"):
        overrides.setdefault("server", {})["noUi"] = True
    check_ui_flag(overrides.get("server", {}))
    note_needless(arguments)
    middleware = [stack.import_middleware(name) for name in arguments.middleware]
    setup = Setup(
        api_socket=api,
        status_socket=status,
        tls=_tls(arguments),
        keys=keys,
        middleware=middleware,
        state=arguments.state_dir,
        overrides=overrides,
    )
    if not (arguments.file or arguments.assignment):
        return _without_manifest(setup, arguments)
    if arguments.allow_inline_model_loading or arguments.models:
        raise SpecError("Requests cannot switch the model where a manifest says which it is. Give that in --models.")
    if arguments.assignment:
        source = follow.assignments(arguments.assignment, arguments.initial_assignment)
        return replace(setup, follow=source, manifest="of its ModelServer, as with kubectl edit", is_in_pod=True)
    source = follow.manifest(arguments.file, overrides, keys.is_needed)
    state = setup.state or _default_state(arguments.file, api)
    return replace(setup, follow=source, manifest=f"in {arguments.file}", state=state)


def note_needless(arguments: argparse.Namespace) -> None:
    for flag in arguments.needless:
        logger.info("%s is not needed here, and has no effect.", flag)
    if arguments.tokenizer_mode not in (None, "auto"):
        logger.info("--tokenizer-mode has no effect: the fast tokenizer is always used.")


def state_root() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "hotseat"


def _without_manifest(setup: Setup, arguments: argparse.Namespace) -> Setup:
    source, catalog = arguments.model or arguments.named_model, None
    if arguments.allow_inline_model_loading:
        catalog = read_catalog(arguments.models, setup.overrides, setup.keys.is_needed)
        if not catalog:
            logger.warning("Requests can switch only to the models that --models gives, and it gives none.")
    elif arguments.models:
        raise SpecError("--models needs --allow-inline-model-loading.")
    if source:
        return replace(setup, catalog=catalog, first=follow.from_flags(source, setup.overrides))
    if len(arguments.api_keys) > 1:
        raise SpecError(
            "MODEL may have been taken for a key. Put it before --api-keys, or put commas between the keys."
        )
    if stray := [name for name in setup.overrides.get("model", ()) if name not in flags.PERMISSIONS.values()]:
        raise SpecError(f"There is no MODEL for the setting {stray[0]} to apply to.")
    if "adapters" in setup.overrides:
        raise SpecError("There is no MODEL for the adapters to apply to.")
    if not catalog:
        how = "POST /v1/model/load loads one" if setup.keys.admin else "with no --admin-key, none can be loaded"
        logger.warning("No model was given, and %s.", how)
    return replace(setup, catalog=catalog)


def _keys(arguments: argparse.Namespace, environment: Mapping[str, str]) -> Keys:
    """Other servers' variables count too, so that a migration to Hotseat never leaves a server with no key."""

    def given(*names: str) -> list[str]:
        return [environment[name] for name in names if environment.get(name)]

    ordinary = [key for keys in (*arguments.api_keys, *given("HOTSEAT_API_KEYS")) for key in keys.split(",")]
    ordinary += given("APHRODITE_API_KEY", "VLLM_API_KEY")
    admin = given("HOTSEAT_ADMIN_KEY", "APHRODITE_ADMIN_KEY")
    admin += [] if arguments.admin_key is None else [arguments.admin_key]
    if not all(key.strip() for key in ordinary + admin):
        raise SpecError("An API key or the admin key is empty. Was a shell variable not set?")
    return Keys(list(map(os.fsencode, ordinary)), list(map(os.fsencode, admin)), arguments.api_keys_dir)


def _tls(arguments: argparse.Namespace) -> ssl.SSLContext | None:
    if not arguments.ssl_certfile:
        if arguments.ssl_keyfile or arguments.ssl_ca_certs or arguments.ssl_cert_reqs:
            raise SpecError("The other --ssl flags need --ssl-certfile.")
        return None
    if arguments.ssl_cert_reqs and not arguments.ssl_ca_certs:
        raise SpecError("--ssl-cert-reqs needs --ssl-ca-certs.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(arguments.ssl_cert_reqs)
    names = "--ssl-certfile and --ssl-keyfile"
    try:
        # With a password given, OpenSSL does not ask for one on the terminal.
        context.load_cert_chain(arguments.ssl_certfile, arguments.ssl_keyfile, password="")
        names = "--ssl-ca-certs"
        if arguments.ssl_ca_certs:
            context.load_verify_locations(arguments.ssl_ca_certs)
    except OSError as error:
        raise SpecError(f"{names} cannot be used: {one_line(error)}.") from None
    return context


def _default_state(manifest: Path, listening: socket.socket) -> Path:
    """The same folder each time that this manifest is served on this port."""
    key = f"{manifest.absolute()}:{listening.getsockname()[1]}"
    return state_root() / hashlib.sha256(os.fsencode(key)).hexdigest()[:12]
