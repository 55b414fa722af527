"""Reads --models: the models that requests may choose among under inline loading."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.sources.locate import check_source, folder_error, local_folder, model_name
from hotseat_server.hosting import follow
from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.manifest import SpecError

logger = logging.getLogger(__name__)

_SUFFIXES = (".yaml", ".yml")


def read_catalog(entries: Sequence[str], overrides: follow.Overrides, has_keys: bool) -> dict[str, Assignment]:
    """Each model under each of its names. An entry is a manifest, a folder of them, or a model. Raises SpecError."""
    try:
        assignments = [each for entry in entries for each in _read(entry, follow.without_model(overrides), has_keys)]
        for assignment in assignments:
            _check_sources(assignment.wanted)
    except ModelError as error:
        raise SpecError(f"--models: {error}") from None
    catalog: dict[str, Assignment] = {}
    for assignment in assignments:
        model = assignment.wanted.model
        for name in filter(None, (*model.aliases, assignment.name or model_name(model.source))):
            if catalog.setdefault(name, assignment).wanted.id != assignment.wanted.id:
                raise SpecError(f"Two of the models in --models have the name {name}.")
    # Manifests with different settings may share a source. The source's name goes to the first of them.
    for assignment in assignments:
        catalog.setdefault(model_name(assignment.wanted.model.source), assignment)
    return catalog


def _read(entry: str, overrides: follow.Overrides, has_keys: bool) -> list[Assignment]:
    check_source(entry)
    try:
        path = Path(entry).expanduser()
        if path.is_file() or path.suffix in _SUFFIXES:
            files = [path]
        elif path.is_dir() and not (path / "config.json").exists():
            if not (files := sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES)):
                raise SpecError(f"{path} in --models holds neither manifests nor a model.")
        else:
            files = []
    except (OSError, RuntimeError) as error:
        raise folder_error(entry, error) from None
    if not files:
        return [follow.from_flags(entry, overrides)]
    return [each for file in files for each in _models_of(follow.read_manifest(file, overrides, has_keys))]


def _models_of(assignment: Assignment) -> list[Assignment]:
    """Each entry of spec.models counts as a manifest of its own."""
    if pinned := [entry.name for entry in assignment.models if entry.pinned]:
        raise SpecError(f"--models loads on demand, and cannot keep {pinned[0]} pinned. Serve its manifest with -f.")
    return [assignment.for_entry(entry) for entry in assignment.models] or [assignment]


def _check_sources(wanted: Revision) -> None:
    """A folder that is missing may be mounted or filled later, so it fails only the requests for its model."""
    for source in filter(None, (wanted.model.source, wanted.model.tokenizer, *(a.source for a in wanted.adapters))):
        if (folder := local_folder(source)) and not os.path.exists(folder):  # noqa: PTH110 (Path.exists can raise)
            logger.warning("The folder %s in --models does not exist, so its model cannot be loaded yet.", folder)
