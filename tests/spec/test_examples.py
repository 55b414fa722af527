"""Every manifest in the docs and examples is one that a cluster would take."""

import re
from pathlib import Path

import pytest

from hotseat_spec.admission import refusals
from hotseat_spec.manifest import find_manifests, parse_object, parse_yaml
from hotseat_spec.settings import ModelServerSpec

ROOT = Path(__file__).parents[2]
FILES = sorted(path for path in (ROOT / "examples").rglob("*") if path.suffix in (".yaml", ".yml"))
BLOCKS = {
    f"{page.name}-{number}": block
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for number, block in enumerate(re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text()), 1)
}
SECTIONS = {field.alias for field in ModelServerSpec.model_fields.values()}


def check(manifest):
    _, spec = parse_object(manifest)
    assert refusals(manifest, spec) == []


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT / "examples")))
def test_an_example_is_valid(path):
    manifests = find_manifests(path.read_bytes())
    assert len(manifests) == len(re.findall("(?m)^kind: ModelServer", path.read_text()))
    for manifest in manifests:
        check(manifest)


def shown_manifests():
    """A block that shows part of a spec gets the rest."""
    for name, block in BLOCKS.items():
        yield from (pytest.param(manifest, id=name) for manifest in find_manifests(block.encode()))
        for document in parse_yaml(block.encode()):
            part = document.get("spec", document) if isinstance(document, dict) and "kind" not in document else {}
            # The chart's values have a `server` too.
            if part.keys() & (SECTIONS - {"server"}):
                named = {check.get("adapter") for check in part.get("rollout", {}).get("checks", ())} - {None}
                rest = {"model": {"source": "a/b"}, "adapters": [{"name": each, "source": "a/c"} for each in named]}
                top = {"apiVersion": "hotseat.dev/v1alpha1", "kind": "ModelServer", "metadata": {"name": "a"}}
                whole = rest | part | {"model": rest["model"] | part.get("model", {})}
                yield pytest.param(top | {"spec": part if "models" in part else whole}, id=name)


@pytest.mark.parametrize("manifest", list(shown_manifests()))
def test_a_manifest_in_the_docs_is_valid(manifest):
    check(manifest)


def test_there_are_some():
    assert FILES
    assert list(shown_manifests())
