"""Times how long many ModelServers at zero replicas take to settle: `tools/e2e benchmarks/scale.py`.

The clock starts before the first is created, and stops when all are Ready and have their Deployments.
"""

import argparse
import json
import re
import time

from tests.e2e import kube, setup

_QUIET_SECONDS = 10


def count_deployments() -> int:
    """Without listing them all, which would compete with the operator for the API server."""
    page = json.loads(kube.kubectl("get", "--raw", f"/apis/apps/v1/namespaces/{kube.NAMESPACE}/deployments?limit=1"))
    return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)


def count_ready() -> int:
    return sum(each["status"].get("phase") == "Ready" for each in kube.get("modelservers")["items"])


def versions() -> set[str]:
    listed = "--output=jsonpath={.items[*].metadata.resourceVersion}"
    return set(kube.kubectl("get", "modelservers,deployments,services,configmaps,events", listed).split())


def peak_memory() -> int:
    """The operator's largest resident size so far, in bytes."""
    status = kube.kubectl("exec", kube.OPERATOR, "--", "cat", "/proc/1/status", namespace=kube.SYSTEM_NAMESPACE)
    return int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    count = parser.parse_args().count
    items = [
        {
            "apiVersion": "hotseat.dev/v1alpha1",
            "kind": "ModelServer",
            "metadata": {"name": f"idle-{number}"},
            "spec": {"model": {"source": f"org/model-{number}"}, "replicas": 0},
        }
        for number in range(count)
    ]
    with setup.chart():
        began = time.monotonic()
        kube.kubectl("create", "--filename=-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
        while count_deployments() < count:
            assert time.monotonic() - began < 300, "they did not settle"
            time.sleep(1)
        kube.eventually(lambda: count_ready() == count, "all to be Ready")
        seconds = time.monotonic() - began

        # Kubernetes's own controllers are still filling in the last Deployments.
        time.sleep(5)
        before = versions()
        time.sleep(_QUIET_SECONDS)
        result = {
            "count": count,
            "settle_seconds": round(seconds, 1),
            f"objects_written_in_{_QUIET_SECONDS}_seconds_at_rest": len(versions() - before),
            "operator_peak_megabytes": round(peak_memory() / 1e6),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
