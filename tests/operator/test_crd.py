import json
from pathlib import Path

import pytest
import yaml

from hotseat_operator.workloads.names import HTTP_PORT, SERVER_LABEL
from hotseat_spec import crd
from hotseat_spec.manifest import parse_manifest

ROOT = Path(__file__).parents[2]


def fields(schema, path=""):
    for name, field in schema.get("properties", {}).items():
        yield f"{path}{name}", field
        yield from fields(field.get("items", field), f"{path}{name}.")


def all_fields():
    return dict(fields(crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]))


@pytest.mark.parametrize("path", ["crds/modelservers.yaml", "charts/hotseat/files/modelservers.yaml"])
def test_committed_crd_is_current(path):
    current = (ROOT / path).read_text() == crd.render()
    assert current, "run: python -m hotseat_spec.crd > crds/modelservers.yaml"


def test_no_default_can_enter_a_revision():
    defaults = {path: field["default"] for path, field in all_fields().items() if "default" in field}
    assert defaults == {"spec.replicas": 1, "status": {"observedGeneration": -1}}


def test_every_setting_is_explained():
    settings = {path: field for path, field in all_fields().items() if path.startswith("spec")}
    assert [path for path, field in settings.items() if not field.get("description")] == []
    assert settings["spec.engine.maxNumSeqs"]["description"].endswith("Default: 256.")


def test_crd_fits_the_annotation_of_a_client_side_apply():
    assert len(json.dumps(crd.definition())) < 256 * 1024


def test_scale_reads_fields_that_exist():
    paths = crd.definition()["spec"]["versions"][0]["subresources"]["scale"]
    assert {name: all_fields()[path.lstrip(".")]["type"] for name, path in paths.items()} == {
        "specReplicasPath": "integer",
        "statusReplicasPath": "integer",
        "labelSelectorPath": "string",
    }


def test_inference_pool_finds_the_pods():
    pool, _ = yaml.safe_load_all((ROOT / "examples/gateway/inference-pool.yaml").read_text())
    assert pool["spec"]["selector"]["matchLabels"] == {SERVER_LABEL: "chat"}
    assert pool["spec"]["targetPorts"] == [{"number": HTTP_PORT}]


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_example_is_valid(example):
    name, _ = parse_manifest(example.read_bytes())
    assert name == example.stem
