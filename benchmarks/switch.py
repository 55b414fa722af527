"""Times `kubectl apply` to the new model's first token, against re-creating the pod: `tools/e2e benchmarks/switch.py`.

One idle replica goes from SmolLM2-360M to SmolLM2-135M, with both on the node's disk.
"""

import argparse
import json
import statistics
import time

import httpx

from tests.e2e import kube, setup
from tests.e2e.toolbox import service_url

LARGE, SMALL = "pvc://models/large", "pvc://models/small"
_POLL_SECONDS = 0.03


def wait_for_token(url: str, model: str) -> None:
    """Asks until the server knows that name. Until then it answers 404, which costs it next to nothing."""
    body = {"model": model, "prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
    deadline = time.monotonic() + 120
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        while time.monotonic() < deadline:
            try:
                if client.post("/v1/completions", json=body).is_success:
                    return
            except httpx.ConnectError:
                pass
            time.sleep(_POLL_SECONDS)
    raise TimeoutError(f"{model} did not answer")


def time_switch(server: kube.ModelServer, url: str, name: str) -> float:
    server.apply().wait()
    # The old engine must have ended, and the kubelet must be at rest.
    time.sleep(2)
    began = time.monotonic()
    server.apply(model={"source": SMALL, "aliases": [name]})
    wait_for_token(url, name)
    seconds = time.monotonic() - began
    server.wait()
    return seconds


def time_new_pod(server: kube.ModelServer, url: str) -> float:
    """The best case for a new pod: the old one is not waited for, and the image is on the node."""
    time.sleep(2)
    began = time.monotonic()
    kube.kubectl("delete", "pods", server.selector, "--grace-period=0", "--force")
    (pod,) = kube.eventually(server.pods, "the new pod")
    kube.kubectl("wait", f"pod/{pod['metadata']['name']}", "--for=condition=Ready", "--timeout=120s")
    wait_for_token(url, server.name)
    seconds = time.monotonic() - began
    server.wait()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--switches", type=int, default=5)
    parser.add_argument("--new-pods", type=int, default=3)
    parser.add_argument("--strategy", choices=["Auto", "Overlap", "Replace"], default="Auto")
    options = parser.parse_args()
    with setup.chart(), setup.toolbox():
        server = kube.ModelServer("chat", model={"source": LARGE}, rollout={"strategy": options.strategy})
        server.apply().wait()
        with service_url(server.name) as url:
            switches = [time_switch(server, url, f"small-{number}") for number in range(options.switches)]
            (status,) = server.pod_statuses().values()
            new_pods = [time_new_pod(server, url) for _ in range(options.new_pods)]
        server.delete()
    result = {
        "strategy": status["strategy"],
        "switch_seconds": [round(seconds, 2) for seconds in switches],
        "switch_median": round(statistics.median(switches), 2),
        "new_pod_seconds": [round(seconds, 2) for seconds in new_pods],
        "times_faster": round(statistics.median(new_pods) / statistics.median(switches), 1),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
