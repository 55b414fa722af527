"""Makes the CustomResourceDefinition from the types: `python -m hotseat_spec.crd > crds/modelservers.yaml`."""

import json
from typing import Any

import yaml
from pydantic import BaseModel

from hotseat_spec import GROUP, KIND, PLURAL, VERSION
from hotseat_spec.base import Settings
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import ModelServerStatus

Schema = dict[str, Any]

# Each row has a section of the spec, a CEL rule for it, and the rule's message. No rule involves `replicas`, which an
# autoscaler must be free to set.
_RULES = (
    (
        "model",
        "!self.source.contains('://') || self.source.startsWith('pvc://') || self.source.startsWith('s3://')",
        "source must be a hub id, a path, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER, and not another kind of URL",
    ),
    (
        "model",
        "!self.source.contains('://') || self.source.matches('://[^/]')",
        "source must name a claim or a bucket after ://",
    ),
    (
        "model",
        "!has(self.revision) || !(self.source.contains('://') || self.source.startsWith('/'))",
        "only a model from the hub has a revision; to read another source again, change rollout.nonce",
    ),
    (
        "engine",
        "!has(self.device) || !has(self.backend) || self.device != 'cuda' || self.backend != 'cpu'",
        "the cpu back end cannot run on the device cuda",
    ),
    ("", "has(self.model) != has(self.models)", "needs either model or models, and not both"),
    (
        "",
        "!has(self.models) || ((!has(self.adapters) || size(self.adapters) == 0)"
        " && (!has(self.rollout) || !has(self.rollout.checks) || size(self.rollout.checks) == 0))",
        "with models, adapters and checks belong in a model's entry",
    ),
    (
        "",
        "!has(self.auth) || !has(self.auth.secretName) || !has(self.credentials) || !has(self.credentials.secretName)"
        " || self.auth.secretName != self.credentials.secretName",
        "auth and credentials need separate Secrets, since every value in the first is an API key",
    ),
)

# The rules for each check. Whatever an earlier release stored passes them. `Check` has the same messages.
_CHECK_RULES = (
    ("has(self.messages) != has(self.prompt)", "needs either messages or a prompt, and not both"),
    (
        "has(self.messages) || !(has(self.tools) || has(self.expectCall))",
        "tools and expectCall need messages in place of the prompt",
    ),
    (
        "has(self.prompt) || !(has(self.near) || has(self.far))",
        "near and far are for an embedding model or a reranker, and need a prompt, not messages",
    ),
    ("!has(self.messages) || has(self.expect) || has(self.expectCall)", "messages need expect or expectCall"),
)


def definition() -> dict[str, Any]:
    spec, status = _schema_of(ModelServerSpec), _schema_of(ModelServerStatus)
    # The API server writes defaults into the object, where they would count as set by the user and so be
    # part of a revision's hash. So the schema has only two defaults: autoscalers need `replicas`, and
    # without `observedGeneration` a new resource would read as healthy.
    spec["properties"]["replicas"]["default"] = ModelServerSpec.model_fields["replicas"].default
    status["default"] = {"observedGeneration": ModelServerStatus().observed_generation}
    fields, entry = spec["properties"], spec["properties"]["models"]["items"]
    sections = {
        "": [spec],
        "model": [fields["model"], entry],
        "engine": [fields["engine"], entry["properties"]["engine"]],
        "check": [fields["rollout"]["properties"]["checks"]["items"], entry["properties"]["checks"]["items"]],
    }
    for section, rule, message in (*_RULES, *(("check", *row) for row in _CHECK_RULES)):
        for checked in sections[section]:
            checked.setdefault("x-kubernetes-validations", []).append({"rule": rule, "message": message})
    schema = {
        "description": "Serves one or more models. Editing a model switches it inside the running pods.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": spec,
            "status": status,
        },
        "x-kubernetes-validations": [
            {
                "rule": "self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')",
                "message": "the name is also a Service's: at most 63 of a-z, 0-9 and '-', starting with a letter",
            }
        ],
    }
    ready_message = '.status.conditions[?(@.type=="Ready")].message'
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "additionalPrinterColumns": [
            {"name": "Model", "type": "string", "jsonPath": ".status.model"},
            {"name": "Ready", "type": "string", "jsonPath": ".status.ready"},
            {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
            {"name": "Message", "type": "string", "jsonPath": ready_message, "priority": 1},
            {"name": "Placement", "type": "string", "jsonPath": ".status.placement", "priority": 1},
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting the CRD would delete every ModelServer, so `helm uninstall` must leave it.
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "listKind": f"{KIND}List", "plural": PLURAL, "singular": KIND.lower()},
            "versions": [version],
        },
    }


def render() -> str:
    header = "# Generated: python -m hotseat_spec.crd > crds/modelservers.yaml\n"
    # The round trip through JSON undoes shared objects, which YAML would write as anchors.
    return header + yaml.safe_dump(json.loads(json.dumps(definition())), sort_keys=False, width=116)


def _schema_of(model: type[BaseModel]) -> Schema:
    schema = model.model_json_schema()
    return _structural(schema, schema.pop("$defs", {}), issubclass(model, Settings))


def _structural(schema: Schema, definitions: dict[str, Schema], written_by_user: bool) -> Schema:
    """Rewrites JSON Schema as the subset of OpenAPI 3.0 that a CRD allows."""
    schema = dict(schema)
    if {"type": "null"} in schema.get("anyOf", ()):
        (value,) = (choice for choice in schema.pop("anyOf") if choice != {"type": "null"})
        schema = value | schema
    if reference := schema.pop("$ref", None):
        schema = definitions[reference.rpartition("/")[2]] | schema
    schema.pop("title", None)

    default = schema.pop("default", None)
    if description := " ".join(schema.pop("description", "").split()):
        if written_by_user and isinstance(default, str | int | float):
            description += f" Default: {default if isinstance(default, str) else json.dumps(default)}."
        schema = {"description": description} | schema

    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if exclusive in schema:
            schema[bound], schema[exclusive] = schema[exclusive], True
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]

    others = schema.pop("additionalProperties", False)
    if others is True:
        schema["x-kubernetes-preserve-unknown-fields"] = True
    elif others:
        schema["additionalProperties"] = _structural(others, definitions, written_by_user)
    if "items" in schema:
        schema["items"] = _structural(schema["items"], definitions, written_by_user)
    if "properties" in schema:
        schema["properties"] = {
            name: _structural(field, definitions, written_by_user) for name, field in schema["properties"].items()
        }
    return schema


if __name__ == "__main__":
    print(render(), end="")
