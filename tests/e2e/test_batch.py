"""The example Job, with only its image, its PVC and its model changed."""

import json

import yaml

from tests.e2e import kube
from tests.e2e.toolbox import CACHE_PVC

COUNT = 400
RESULTS = "/models/cache/job/results.jsonl"


def example_job(hub):
    job = yaml.safe_load((kube.ROOT / "examples/batch/job.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    container["image"] = kube.image("server")
    container["args"] += ["--model=test/tiny-a", "--max-concurrency=1"]
    container["env"].append({"name": "HF_ENDPOINT", "value": hub})
    container["resources"]["requests"] = {"cpu": "100m", "memory": "100Mi"}
    container["volumeMounts"][0]["subPath"] = "job"
    pod["volumes"][0]["persistentVolumeClaim"]["claimName"] = CACHE_PVC
    return job


def test_the_job_outlives_a_killed_pod_and_answers_each_request_once(toolbox):
    request = {
        "custom_id": "&",
        "url": "/v1/completions",
        "body": {"prompt": "a", "max_tokens": 60, "ignore_eos": True},
    }
    write = f"seq {COUNT} | sed 's|.*|{json.dumps(request)}|' > /models/cache/job/requests.jsonl"
    toolbox.shell(f"mkdir -m 777 /models/cache/job && {write}")
    kube.apply(example_job(toolbox.hub))
    try:
        (first,) = kube.eventually(lambda: kube.get("pods", "--selector=job-name=batch")["items"], "a pod")
        kube.eventually(lambda: toolbox.shell(f"head -c 1 {RESULTS} || true"), "a result")
        toolbox.kill(first)
        kube.kubectl("wait", "job/batch", "--for=condition=Complete", "--timeout=150s")
        results = [json.loads(line) for line in toolbox.shell(f"cat {RESULTS}").splitlines()]
        assert sorted(int(each["custom_id"]) for each in results) == list(range(1, COUNT + 1))
        assert {each["response"]["status_code"] for each in results} == {200}
        assert "Resuming" in kube.kubectl("logs", "--selector=job-name=batch", "--tail=-1")
    finally:
        kube.kubectl("delete", "job", "batch", "--cascade=foreground")
        toolbox.shell("rm -rf /models/cache/job")
