"""The ways to give a host its assignments: flags, a manifest that is edited, or the operator's file.

Files are polled. Unlike notifications, polling sees a save by rename, a swapped symlink, a bind mount and a network
file system alike, and ten stat calls a second cost nothing. They run on a thread, since a network file system may
stall.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any

from hotseat_engine.api.errors import one_line
from hotseat_server.hosting.host import Host
from hotseat_spec.assignment import MODEL_LIST, Assignment, ModelAssignment, Revision
from hotseat_spec.manifest import SpecError, parse_manifest, parse_spec
from hotseat_spec.settings import ModelEntry, ModelServerSpec

Follow = Callable[[Host], Coroutine[Any, Any, None]]
"""Gives the host its assignments. If it returns, the server has failed."""
Overrides = Mapping[str, Mapping[str, Any]]
"""The settings that flags gave, by section of the spec. The section `adapters` has each under its name."""

_FIELDS_OF_ONE_MODEL = ("aliases", "revision", "tokenizer")
_POLL_SECONDS = 0.1
# An editor may take several writes to save, and half a manifest can be a valid one: cut within its name,
# SmolLM2-135M-Instruct is another model. So a file must rest before it is read, and longer if it ends within a line.
_REST_POLLS = 3
_MID_LINE_REST_POLLS = 20


def from_flags(source: str, overrides: Overrides) -> Assignment:
    """Raises SpecError."""
    return assignment_of(_spec_of({"model": {"source": source}}, overrides))


def manifest(path: Path, overrides: Overrides, has_keys: bool) -> Follow:
    """Raises SpecError at once. Each later save is a new attempt, so saving again retries a model that failed."""
    read_manifest(path, overrides, has_keys)

    async def follow(host: Host) -> None:
        async for number, content in _changes(path, _rest_polls):
            try:
                host.assign(await asyncio.to_thread(_parse, path, content, overrides, has_keys, number))
            except Exception as error:  # Nothing in the file may end the server.
                host.reject(f"{error} Nothing changes until it is saved again.")

    return follow


def assignments(path: Path, initial: Path | None) -> Follow:
    """`initial` counts only if `path` is empty at the start, when a new pod has not been told anything yet."""

    async def follow(host: Host) -> None:
        async for number, content in _changes(path, lambda content: 0):
            is_empty = isinstance(content, OSError) or not content
            text = await asyncio.to_thread(_read, initial) if is_empty and number == 0 and initial else content
            try:
                if isinstance(text, bytes) and text:
                    host.assign(Assignment.model_validate_json(text))
            except Exception as error:
                host.reject(f"The server cannot read its assignment, and may be too old: {one_line(error)}.")

    return follow


def overridden(fields: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    return {**fields, **{section: {**fields.get(section, {}), **values} for section, values in overrides.items()}}


def without_model(overrides: Overrides) -> Overrides:
    """The flags that hold whichever model is loaded."""
    return {section: values for section, values in overrides.items() if section not in ("model", "adapters")}


def assignment_of(spec: ModelServerSpec, name: str | None = None, attempt: int = 0) -> Assignment:
    """With no operator to spread a list over replicas, every entry is preloaded."""
    assignment = Assignment(
        name=name,
        wanted=MODEL_LIST if spec.models else Revision.of(spec),
        attempt=attempt,
        rollout=spec.rollout.for_server(),
        server=spec.server,
        sharing=spec.sharing,
        cache_size=spec.cache.size,
    )
    entries = tuple(_entry_of(spec, entry, attempt) for entry in spec.models)
    return assignment.model_copy(update={"models": entries}) if entries else assignment


def _entry_of(spec: ModelServerSpec, entry: ModelEntry, attempt: int) -> ModelAssignment:
    alone = spec.for_entry(entry)
    return ModelAssignment(
        name=entry.name,
        wanted=Revision.of(alone),
        attempt=attempt,
        checks=alone.rollout.checks,
        allow_embedding_change=alone.rollout.allow_embedding_change,
        pinned=entry.pinned,
        preload=True,
    )


def read_manifest(path: Path, overrides: Overrides, has_keys: bool, attempt: int = 0) -> Assignment:
    return _parse(path, _read(path), overrides, has_keys, attempt)


def _parse(path: Path, content: bytes | OSError, overrides: Overrides, has_keys: bool, attempt: int) -> Assignment:
    if isinstance(content, OSError):
        raise SpecError(f"{path} cannot be read: {content.strerror}.")
    try:
        name, spec = parse_manifest(content)
        if spec.auth.secret_name and not has_keys:
            raise SpecError(
                "auth.secretName asks for API keys. With no cluster, they must come from --api-keys-dir or --api-keys"
            )
        return assignment_of(_spec_of(spec.as_set(), overrides), name, attempt)
    except SpecError as error:
        raise SpecError(f"{path} is not a usable manifest: {str(error).rstrip('.')}.") from None


def _spec_of(fields: Mapping[str, Any], overrides: Overrides) -> ModelServerSpec:
    if fields.get("models"):
        return _list_spec_of(fields, overrides)
    adapters = {adapter["name"]: adapter for adapter in fields.get("adapters", ())}
    merged = overridden({**fields, "adapters": adapters}, overrides)
    return parse_spec(merged | {"adapters": list(merged["adapters"].values())})


def _list_spec_of(fields: Mapping[str, Any], overrides: Overrides) -> ModelServerSpec:
    """A flag overrides its field in every entry."""
    model = overrides.get("model", {})
    if "adapters" in overrides or any(name in model for name in _FIELDS_OF_ONE_MODEL):
        name = next((name for name in _FIELDS_OF_ONE_MODEL if name in model), "adapters")
        raise SpecError(f"a flag cannot set {name} for all of spec.models, so put that in a model's entry")
    engine = {"engine": overrides["engine"]} if "engine" in overrides else {}
    entries = [overridden({**entry, **model}, engine) for entry in fields["models"]]
    return parse_spec(overridden({**fields, "models": entries}, without_model(overrides)))


def _rest_polls(content: bytes | OSError) -> int:
    return _REST_POLLS if isinstance(content, bytes) and content.endswith(b"\n") else _MID_LINE_REST_POLLS


async def _changes(
    path: Path, rest_polls: Callable[[bytes | OSError], int]
) -> AsyncIterator[tuple[int, bytes | OSError]]:
    """Yields 0 and the content at once, and the next number each time that the file has changed and come to rest.

    A file that could not be read is tried until it can be, or a passing lack of descriptors would lose an edit.
    """
    reported = latest = await asyncio.to_thread(_signature, path)
    numbers, quiet_polls, content = itertools.count(), 0, await asyncio.to_thread(_read, path)
    yield next(numbers), content
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        now = await asyncio.to_thread(_signature, path)
        latest, quiet_polls = now, quiet_polls + 1 if now == latest else 0
        if latest == reported and isinstance(content, bytes):
            continue
        found = await asyncio.to_thread(_read, path)
        if quiet_polls >= rest_polls(found) and (latest != reported or isinstance(found, bytes)):
            reported, content = latest, found
            yield next(numbers), content


def _signature(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read(path: Path) -> bytes | OSError:
    try:
        return path.read_bytes()
    except OSError as error:
        return error
