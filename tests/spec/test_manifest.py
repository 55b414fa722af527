import json
from pathlib import Path

import pytest
import yaml

from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.manifest import SpecError, parse_manifest, parse_spec, parse_yaml

EXAMPLES = Path(__file__).parents[2] / "examples"
CHAT = (EXAMPLES / "chat.yaml").read_text()


def revision(**spec):
    return Revision.of(parse_spec({"model": {"source": "a/b"}} | spec)).id


FIELDS = yaml.safe_load(CHAT)
SAVED = {
    "BOM": CHAT.encode("utf-8-sig"),
    "CRLF": CHAT.replace("\n", "\r\n").encode(),
    "PowerShell": CHAT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": CHAT.encode("utf-16-be"),
    "no last newline": CHAT.rstrip().encode(),
    "comments": CHAT.replace("\n", "  # café: {\n# ---\n").encode(),
    "several documents": f"---\nkind: Secret\nenum: [=]\n---\n# none\n---\n{CHAT}---\n".encode(),
    "joined files with a BOM each": "kind: Secret\n---\n".encode("utf-8-sig") + CHAT.encode("utf-8-sig"),
    "List": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [{"kind": "Secret"}, FIELDS]}).encode(),
    "the API's list": json.dumps(FIELDS | {"kind": "ModelServerList", "items": [FIELDS]}).encode(),
    "JSON with tabs": json.dumps(FIELDS, indent="\t").encode("utf-8-sig"),
    "JSON array": json.dumps([FIELDS]).encode(),
    "null": f"{CHAT}  engine:\n".encode(),
    "merged keys": CHAT.replace("- prompt:", "- <<: {expect: Rome}\n        prompt:").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_manifest_reads_the_same_however_it_was_saved(how):
    assert parse_manifest(SAVED[how]) == parse_manifest(CHAT.encode())


def test_values_are_read_as_kubectl_reads_them():
    assert parse_yaml(b"[2025-02-30, 1e-3, 1e3456a]") == [["2025-02-30", 0.001, "1e3456a"]]
    assert parse_yaml(json.dumps("\U0001f680").encode()) == ["\U0001f680"]


def test_another_encoding_is_refused_with_its_line():
    with pytest.raises(SpecError, match="line 13 is not UTF-8 text"):
        parse_manifest(CHAT.replace("Paris", "Orléans").encode("cp1252"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (CHAT, "", "found 0"),
        (CHAT, f"{CHAT}---\n{CHAT}", "found 2"),
        ("v1alpha1", "v1", "apiVersion must be hotseat.dev/v1alpha1"),
        ("name: chat", "name:", "metadata.name is required"),
        ("  model:", "\tmodel:", "not valid YAML: line 8: a tab cannot indent"),
        ("expect: Paris", 'expect: "Paris', "while scanning a quoted scalar from line 13"),
        ("kind: ", "kind:\xa0", "line 4 has a no-break space"),
        (CHAT, '{"kind": 1, "kind": 2}', "kind is given twice"),
        ("kind: ModelServer", "kind: Modelserver", "kind must be ModelServer, not Modelserver"),
        ("kind:", "Kind:", "unknown top-level field Kind (did you mean kind?)"),
        ("spec:", "sepc:", "unknown top-level field sepc (did you mean spec?)"),
        ("  rollout:", "    max-model-len: 9\n  rollout:", "(did you mean maxModelLen?)"),
        ("  rollout:", "  engine: {maxModelLen: 9}\n  rollout:", "(did you mean spec.model.maxModelLen?)"),
        ("  rollout:", "  nodeSelector: {}\n  rollout:", "(did you mean spec.pod.nodeSelector?)"),
        ("  rollout:", "    aliases: smol\n  rollout:", "spec.model.aliases must be a list, not 'smol'"),
        ("source:", "sorce:", "spec.model.sorce is not a known field (did you mean source?)"),
        ("expect:", "expects:", "spec.rollout.checks[0].expects is not a known field (did you mean expect?)"),
        ("expect: Paris", "expect: (Paris", "'(Paris' is not a regular expression"),
        ("expect: Paris", "expect: a{99999999999}", "is not a regular expression"),
        ("expect: Paris", "expect: yes", "expect must be text, and YAML reads it as True: put it in quotes"),
        ("  rollout:", f"  cache: {{size: {'9' * 400}Gi}}\n  rollout:", "spec.cache.size: is too large"),
        ("  rollout:", "rollout:", "unknown top-level field rollout"),
        ("  rollout:", "  model: {}\n  rollout:", "line 10: model is given twice"),
        ("    checks:", "    holdTimeout: soon\n    checks:", "'soon' is not written like 30, 30s or 5m"),
        ("expect: Paris", "near: Paris", "checks[0]: near and far are for an embedding model"),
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
