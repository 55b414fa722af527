"""Checks each ModelServer in the files, and prints what it finds."""

import argparse
import io
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from hotseat_server.check.findings import Finding, Outcome, failure, unchecked, worst
from hotseat_spec import KIND
from hotseat_spec.admission import refusals
from hotseat_spec.manifest import SpecError, find_manifests, parse_object
from hotseat_spec.resources import GPU, count_gpus
from hotseat_spec.settings import ModelServerSpec

_SUFFIXES = (".yaml", ".yml", ".json")


def run(arguments: argparse.Namespace) -> NoReturn:
    # What a manifest says is shown, and a runner's locale may be ASCII.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    outcomes: Counter[Outcome] = Counter()
    with tempfile.TemporaryDirectory(prefix="hotseat-check-") as scratch:
        for title, findings in _reports(arguments, Path(scratch)):
            outcomes[_show(title, findings)] += 1
    if not outcomes:
        outcomes[_show(", ".join(map(str, arguments.files)), [unchecked(f"There is no {KIND} in this.")])] += 1
    print(", ".join(f"{outcomes[each]} {each.name.lower()}" for each in reversed(Outcome) if outcomes[each]))
    sys.exit(worst(outcomes).value)


def _reports(arguments: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, list[Finding]]]:
    models = None
    for path in (file for given in arguments.files for file in _files(given)):
        is_piped = str(path) == "-"
        shown = "stdin" if is_piped else str(path)
        try:
            manifests = find_manifests(sys.stdin.buffer.read() if is_piped else path.read_bytes())
        except (OSError, SpecError) as error:
            yield (
                shown,
                [failure(f"It cannot be read: {error.strerror}." if isinstance(error, OSError) else str(error))],
            )
            continue
        for number, manifest in enumerate(manifests, 1):
            spec, findings = _validate(manifest)
            if spec and not arguments.offline:
                from hotseat_server.check.models import ModelChecker  # torch takes seconds to import

                models = models or ModelChecker(arguments, scratch)
                findings += models.check(spec)
            yield f"{shown}: {_name(manifest) or f'{KIND} {number}'}", findings


def _files(given: Path) -> list[Path]:
    if str(given) == "-" or not given.is_dir():
        return [given]
    found = (path for path in given.rglob("*") if path.suffix in _SUFFIXES and not path.is_dir())
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(given).parts))


def _validate(manifest: dict[Any, Any]) -> tuple[ModelServerSpec | None, list[Finding]]:
    """With the spec, if it is valid."""
    try:
        _, spec = parse_object(manifest)
    except SpecError as error:
        return None, list(map(failure, error.problems))
    if problems := refusals(manifest, spec):
        return None, list(map(failure, problems))
    if problem := _wrong_device(spec):
        return None, [failure(problem)]
    return spec, [Finding("manifest", "valid")]


def _wrong_device(spec: ModelServerSpec) -> str | None:
    """A cluster takes these, and then the model does not load."""
    device, backend, has_cards = spec.engine.device, spec.engine.backend, count_gpus(spec) != 0
    variables = [each.get("name") for each in spec.pod.env]
    # The operator hides the node's cards from a pod that asks for none, unless it sets this variable itself.
    sees_cards = has_cards or "CUDA_VISIBLE_DEVICES" in variables
    if device == "cuda" and not sees_cards:
        return f"spec.engine.device is cuda, but spec.resources asks for no {GPU}"
    if backend == "cpu" and device == "auto" and has_cards:
        return f"spec.engine.backend is cpu, but the model runs on the {GPU} that spec.resources asks for"
    if backend == "triton" and (device == "cpu" or not sees_cards) and "TRITON_INTERPRET" not in variables:
        why = "spec.engine.device is cpu" if device == "cpu" else f"spec.resources asks for no {GPU}"
        return f"spec.engine.backend is triton, which needs a GPU, but {why}"
    return None


def _name(manifest: dict[Any, Any]) -> str | None:
    match manifest:
        case {"metadata": {"name": str(name), "namespace": str(namespace)}}:
            return f"{namespace}/{name}"
        case {"metadata": {"name": str(name)}}:
            return name
    return None


def _show(title: str, findings: list[Finding]) -> Outcome:
    lines = [title, *(f"  {finding.label:<12}{finding.text}" for finding in findings)]
    print("\n".join(lines), end="\n\n", flush=True)
    return worst(finding.outcome for finding in findings)
