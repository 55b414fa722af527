import json
from pathlib import Path

import pytest
import yaml

from hotseat_operator.cli import StartError, read_config
from hotseat_operator.config.policy import Policy
from hotseat_operator.config.settings import OperatorConfig
from hotseat_spec.workload import PodSettings

CHART = Path(__file__).parents[2] / "charts/hotseat"
DEFAULTS = {
    "runtimeClassName": "nvidia",
    "nodeSelector": {"pool": "gpu", "zone": "a"},
    "tolerations": [{"key": "gpu"}],
    "env": [{"name": "HF_ENDPOINT", "value": "https://mirror"}, {"name": "NO_PROXY", "value": ".svc"}],
    "volumes": [{"name": "ca", "configMap": {"name": "ca"}}],
    "volumeMounts": [{"name": "ca", "mountPath": "/ca"}],
}


def merged(**pod):
    config = OperatorConfig(server_image="server:1", pod_defaults=DEFAULTS)
    return config.with_defaults(PodSettings.model_validate(pod)).as_set()


def test_defaults_fill_a_bare_pod():
    assert merged() == DEFAULTS


def test_own_values_win():
    own = {
        "runtimeClassName": "gvisor",
        "nodeSelector": {"zone": "b"},
        "tolerations": [],
        "env": [{"name": "HF_ENDPOINT", "value": "https://other"}],
        "volumes": [{"name": "mine", "secret": {"secretName": "ca"}}],
        "volumeMounts": [{"name": "mine", "mountPath": "/ca"}],
    }
    assert merged(**own) == own | {
        "nodeSelector": {"pool": "gpu", "zone": "b"},
        "env": [DEFAULTS["env"][1], *own["env"]],
        "volumes": DEFAULTS["volumes"] + own["volumes"],
    }


def test_flag_overrides_the_file(tmp_path):
    file = tmp_path / "config.json"
    file.write_text(json.dumps({"serverImage": "server:1", "namespaces": ["a"]}))
    assert read_config(file, None).server_image == "server:1"
    assert read_config(file, "server:2") == OperatorConfig(server_image="server:2", namespaces=("a",))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "cannot read"),
        ("{", "cannot read"),
        ("[]", "the whole file"),
        ("{}", "serverImage: Field required"),
        ("{serverImage: s, policy: {volumes: []}}", "policy.volumes: Extra inputs"),
        ("{serverImage: s, podDefaults: {hostNetwork: true}}", "podDefaults.hostNetwork: Extra inputs"),
    ],
)
def test_bad_file_is_explained(tmp_path, text, complaint):
    file = tmp_path / "config.yaml"
    if text:
        file.write_text(text)
    with pytest.raises(StartError, match=complaint):
        read_config(file, None)


def test_chart_and_operator_agree():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    assert values["policy"] == Policy().model_dump(mode="json")
    assert schema["server"]["properties"]["pod"]["properties"].keys() == PodSettings().model_dump().keys()
