"""All that the rest of the server knows of an API dialect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastapi import APIRouter

from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.capabilities import Capability
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import Json


@dataclass(frozen=True)
class ErrorShape:
    write: Callable[[ApiError], Json]
    path_prefixes: tuple[str, ...]
    """The paths that get this shape, also for a 401 or a 404, which reach no route. The longest prefix wins."""


@dataclass(frozen=True)
class Trial:
    """A route that each new model with the capability must answer before it gets traffic."""

    capability: Capability
    path: str
    make_bodies: Callable[[str], Sequence[Json]]
    """Gets a text that the model can read. One of the bodies must be answered. They ask for one token, fit any context
    that a real request does, and leave the rest to the model's defaults."""


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    """Its key in /.well-known/serviceinfo."""
    title: str
    version: int | str
    base_path: str
    """What a client is given as the end of its base URL."""
    make_routers: Callable[[Pipeline, bool], Sequence[APIRouter]]
    """The second argument says whether the server needs an API key."""
    errors: ErrorShape
    read_error: Callable[[Json], str]
    """The message in an error's body."""
    trials: tuple[Trial, ...]
    model_paths: tuple[str, ...]
    """The routes that run the model."""
    keyless_paths: tuple[str, ...] = ()
    polled_paths: tuple[str, ...] = ()
    """Clients call these many times a minute, so they are left out of the request log."""
