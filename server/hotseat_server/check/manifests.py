"""Finds the ModelServers in files and folders, and validates each."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hotseat_server.check.findings import Finding, failure
from hotseat_spec import KIND
from hotseat_spec.admission import refusals
from hotseat_spec.manifest import SpecError, find_manifests, parse_object
from hotseat_spec.resources import GPU, count_gpus
from hotseat_spec.settings import ModelServerSpec

_SUFFIXES = (".yaml", ".yml", ".json")


def check_manifests(paths: Iterable[Path]) -> Iterator[tuple[str, ModelServerSpec | None, list[Finding]]]:
    """Yields a title, the spec if it is valid, and the findings, for each ModelServer and each unreadable file."""
    for path in (file for given in paths for file in _files(given)):
        is_piped = str(path) == "-"
        shown = "stdin" if is_piped else str(path)
        try:
            manifests = find_manifests(sys.stdin.buffer.read() if is_piped else path.read_bytes())
        except (OSError, SpecError) as error:
            problem = f"It cannot be read: {error.strerror}." if isinstance(error, OSError) else str(error)
            yield shown, None, [failure(problem)]
            continue
        for number, manifest in enumerate(manifests, 1):
            yield f"{shown}: {_name(manifest) or f'{KIND} {number}'}", *_validate(manifest)


def _files(given: Path) -> list[Path]:
    if str(given) == "-" or not os.path.isdir(given):  # noqa: PTH112 (Path.is_dir can raise)
        return [given]
    found = (path for path in given.rglob("*") if path.suffix in _SUFFIXES and not path.is_dir())
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(given).parts))


def _validate(manifest: dict[Any, Any]) -> tuple[ModelServerSpec | None, list[Finding]]:
    try:
        _, spec = parse_object(manifest)
    except SpecError as error:
        return None, list(map(failure, error.problems))
    if problems := refusals(manifest, spec):
        return None, list(map(failure, problems))
    if not spec.models and (problem := _wrong_device(spec, "spec.engine")):
        return None, [failure(problem)]
    # The other entries would still be served, so they are still checked.
    wrong = {entry.name: _wrong_device(spec.for_entry(entry), "engine") for entry in spec.models}
    failures = [failure(f"For {name}, {problem}") for name, problem in wrong.items() if problem]
    return spec, failures or [Finding("manifest", "valid")]


def _wrong_device(spec: ModelServerSpec, engine: str) -> str | None:
    """Finds a device or back end that a cluster would admit, but on which the model would not load.

    `engine` is what to call the section that has these fields.
    """
    device, backend, has_gpus = spec.engine.device, spec.engine.backend, count_gpus(spec) != 0
    variables = [each.get("name") for each in spec.pod.env]
    # The operator hides the node's GPUs from a pod that asks for none, unless it sets this variable itself.
    sees_gpus = has_gpus or "CUDA_VISIBLE_DEVICES" in variables
    if device == "cuda" and not sees_gpus:
        return f"{engine}.device is cuda, but spec.resources asks for no {GPU}"
    if backend == "cpu" and device == "auto" and has_gpus:
        return f"{engine}.backend is cpu, but the model runs on the {GPU} that spec.resources asks for"
    if backend == "triton" and (device == "cpu" or not sees_gpus) and "TRITON_INTERPRET" not in variables:
        why = f"{engine}.device is cpu" if device == "cpu" else f"spec.resources asks for no {GPU}"
        return f"{engine}.backend is triton, which needs a GPU, but {why}"
    return None


def _name(manifest: dict[Any, Any]) -> str | None:
    match manifest:
        case {"metadata": {"name": str(name), "namespace": str(namespace)}}:
            return f"{namespace}/{name}"
        case {"metadata": {"name": str(name)}}:
            return name
    return None
