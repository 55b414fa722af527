"""Reads --models: the models that requests may choose among under inline loading."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from hotseat_engine.loading.sources.locate import model_name
from hotseat_server.hosting import follow
from hotseat_spec.assignment import Assignment
from hotseat_spec.manifest import SpecError

_SUFFIXES = (".yaml", ".yml")


def read_catalog(entries: Sequence[str], overrides: follow.Overrides, has_keys: bool) -> dict[str, Assignment]:
    """Each model under each of its names. An entry is a manifest, a folder of them, or a model. Raises SpecError."""
    assignments = [each for entry in entries for each in _read(entry, follow.without_model(overrides), has_keys)]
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


def _read(entry: str, overrides: follow.Overrides, has_keys: bool) -> Iterator[Assignment]:
    path = Path(entry).expanduser()
    if path.is_file() or path.suffix in _SUFFIXES:
        yield follow.read_manifest(path, overrides, has_keys)
    elif path.is_dir() and not (path / "config.json").exists():
        if not (files := sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES)):
            raise SpecError(f"{path} in --models holds neither manifests nor a model.")
        yield from (follow.read_manifest(file, overrides, has_keys) for file in files)
    else:
        yield follow.from_flags(entry, overrides)
