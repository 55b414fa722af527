import json
from pathlib import Path

import pytest
import yaml

from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.manifest import SpecError, parse_manifest, parse_spec

EXAMPLES = Path(__file__).parents[2] / "examples"
CHAT = (EXAMPLES / "chat.yaml").read_text()


def revision(**spec):
    return Revision.of(parse_spec({"model": {"source": "a/b"}} | spec)).id


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_examples_are_valid(path):
    assert parse_manifest(path.read_bytes())[1].model.source


@pytest.mark.parametrize(
    "content",
    [
        CHAT.encode("utf-8-sig"),
        CHAT.replace("\n", "\r\n").encode("utf-16"),
        f"---\nkind: Secret\n---\n{CHAT}---\n".encode(),
        json.dumps(yaml.safe_load(CHAT)).encode(),
        f"{CHAT}  engine:\n".encode(),
    ],
    ids=["BOM", "PowerShell", "several documents", "JSON", "null"],
)
def test_a_manifest_reads_the_same_however_it_was_saved(content):
    assert parse_manifest(content) == parse_manifest(CHAT.encode())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (CHAT, "", "found 0"),
        (CHAT, f"{CHAT}---\n{CHAT}", "found 2"),
        ("v1alpha1", "v1", "apiVersion must be hotseat.dev/v1alpha1"),
        ("name: chat", "name:", "metadata.name is required"),
        ("  model:", "\tmodel:", "not valid YAML"),
        ("source:", "sorce:", "spec.model.sorce is not a known field (did you mean source?)"),
        ("expect:", "expects:", "spec.rollout.checks[0].expects is not a known field (did you mean expect?)"),
        ("expect: Paris", "expect: (Paris", "'(Paris' is not a regular expression"),
        ("expect: Paris", "expect: a{99999999999}", "is not a regular expression"),
        ("expect: Paris", "expect: 2025-02-30", "not valid YAML: day"),
        ("  rollout:", f"  cache: {{size: {'9' * 400}Gi}}\n  rollout:", "spec.cache.size: is too large"),
        ("  rollout:", "rollout:", "unknown top-level field rollout"),
        ("  rollout:", "  model: {}\n  rollout:", "model is given twice"),
        ("    checks:", "    holdTimeout: soon\n    checks:", "'soon' is not written like 30, 30s or 5m"),
        ("expect: Paris", "near: Paris", "checks[0]: needs either expect or, for an embedding model, both near"),
        ("expect: Paris", "expect: Paris\n        adapter: a", "names the adapter a, which is not among"),
        ("  rollout:", "  adapters: [{name: a, path: b}]\n  rollout:", "spec.adapters[0].path is not a known field"),
        ("  rollout:", "  adapters: [{name: a, source: b}, {name: a, source: c}]\n  rollout:", "two have the name a"),
        ("model:\n    source:", "model:", "spec.model must be a mapping of fields"),
    ],
)
def test_a_mistake_is_named(old, new, message):
    with pytest.raises(SpecError) as raised:
        parse_manifest(CHAT.replace(old, new).encode())
    assert message in str(raised.value)


def test_a_revision_is_the_model_and_engine_fields_that_were_set():
    assert revision() == revision(
        engine={}, replicas=3, rollout={"strategy": "Replace"}, server={"disableLogStats": True}
    )
    assert revision() != revision(engine={"maxNumSeqs": 256})
    assert revision(engine={"kvCacheMemoryBytes": "1Ki"}) == revision(engine={"kvCacheMemoryBytes": 1024})


def test_a_revision_has_its_adapters_in_any_order():
    one, two = ({"name": name, "source": "a/c"} for name in "12")
    assert revision(adapters=[]) == revision() != revision(adapters=[one]) != revision(adapters=[one | {"nonce": "1"}])
    assert revision(adapters=[one, two]) == revision(adapters=[two, one])


def test_revisions_keep_their_ids_from_release_to_release():
    """Another id would reload every model on an upgrade."""
    assert Revision.of(parse_manifest(CHAT.encode())[1]).id == "1cb8da05d5fe"


def test_an_assignment_carries_no_defaults_and_tolerates_news():
    assignment = Assignment(wanted=Revision.of(parse_spec({"model": {"source": "a/b"}})))
    fields = json.loads(assignment.to_json())
    assert fields == {"wanted": {"id": assignment.wanted.id, "model": {"source": "a/b"}, "engine": {}}}
    assert Assignment.model_validate(fields | {"fromALaterRelease": 1}) == assignment
