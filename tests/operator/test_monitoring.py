"""Checks the shipped queries against what the server, the router and the operator export."""

import asyncio
import json
import re
from pathlib import Path
from typing import get_args

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from starlette.datastructures import Headers

from hotseat_operator.cluster.watch import Watches
from hotseat_operator.cluster.work_queue import WorkQueue
from hotseat_operator.monitoring.metrics import OperatorMetrics
from hotseat_router import metrics as router_metrics
from hotseat_router.fleet import Fleet
from hotseat_router.holding import Holding
from hotseat_server.hosting.host import Host
from hotseat_server.http.record import RequestRecord
from hotseat_server.metrics import server as server_metrics
from hotseat_spec.server_status import ModelStatus, ServerStatus
from hotseat_spec.status import Phase

ROOT = Path(__file__).parents[2]
FILES = ROOT / "charts/hotseat/files"
FUNCTIONS = {"absent", "avg_over_time", "histogram_quantile", "increase", "label_values", "max", "rate", "sum"}
# Prometheus adds these labels to what it scrapes from a pod.
TARGET_LABELS = {"namespace", "pod"}


def samples(text):
    return [sample for family in text_string_to_metric_families(text.decode()) for sample in family.samples]


@pytest.fixture(scope="module")
def exported():
    host = Host(loader=None)
    host.default.labels.model_name = "chat"
    host.status = lambda: ServerStatus(phase="Serving", ready=True, models=[ModelStatus(name="chat", state="Loaded")])
    server = server_metrics.Metrics(host)
    host.events.on_move(host.default.labels, "wake", 1)
    server.responses.add_revision("id", "chat", ())
    server.responses.count("/v1/completions", 200, RequestRecord("", "", Headers(), facts={"revision": "id"}))
    operator = OperatorMetrics({("default", phase.lower()): phase for phase in get_args(Phase)})
    fleet = Fleet(None, None)
    router = router_metrics.Metrics(fleet, Holding(fleet))
    router.requests.labels("chat", "refused").inc()
    router.refusals.labels(503).inc()
    return samples(server.render()) + samples(router.render()) + samples(operator.render(Watches([]), WorkQueue(None)))


def shipped_queries():
    """Each query, with the text that is filled in from its result's labels."""
    for group in yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]:
        yield from ((rule["expr"], rule["annotations"]["summary"]) for rule in group["rules"])
    dashboard = json.loads((FILES / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        yield from ((target["expr"], target["legendFormat"]) for target in panel["targets"])
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            yield re.sub(r"label_values\((.*), (\w+)\)", r"max by (\2) (\1)", variable["query"]), ""
    for trigger in yaml.safe_load((ROOT / "examples/autoscaling/keda.yaml").read_text())["spec"]["triggers"]:
        yield trigger["metadata"]["query"], ""


def mistakes(query, text, exported):
    grouped = {label for labels in re.findall(r"by \((.*?)\)", query) for label in labels.split(", ")}
    yield from (f"{label} is not kept" for label in set(re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", text)) - grouped)
    bare = re.sub(r"\b(?:by|on) \(.*?\)|\[[\w$]+\]", "", query)
    for name, matchers in re.findall(r"([a-z_][\w:]*)(?:\{(.*?)\})?", bare):
        if name in (*FUNCTIONS, "and", "unless"):
            continue
        series = [sample.labels for sample in exported if sample.name == name]
        if not series:
            yield f"no metric {name}"
            continue
        matched = dict(re.findall(r'(\w+)[=!][=~]?"(.*?)"', matchers))
        yield from (f"no label {label}" for label in (grouped | matched.keys()) - series[0].keys() - TARGET_LABELS)
        for label in matched.keys() & {"phase", "result"}:
            yield from (f"no {label} {v}" for v in matched[label].split("|") if v not in [s[label] for s in series])


@pytest.mark.parametrize(("query", "text"), list(shipped_queries()))
def test_query_uses_only_what_is_exported(query, text, exported):
    assert list(mistakes(query, text, exported)) == []


@pytest.mark.parametrize(
    ("query", "text", "mistake"),
    [
        ("rate(vllm:prompt_tokens[5m])", "", "no metric vllm:prompt_tokens"),
        ("sum by (model) (vllm:num_requests_waiting)", "", "no label model"),
        ('hotseat_modelserver_phase{phase=~"Ready|Failed"}', "", "no phase Failed"),
        ("sum(hotseat_held_requests)", "{{ $labels.model_name }}", "model_name is not kept"),
    ],
)
def test_mistake_would_be_noticed(query, text, mistake, exported):
    assert list(mistakes(query, text, exported)) == [mistake]


def test_operator_counts_reconciles_and_forgets_old_phases():
    phases = {("a", "chat"): "Switching", ("a", "gone"): "Ready"}
    metrics = OperatorMetrics(phases)

    def scrape(name):
        found = samples(metrics.render(Watches([]), WorkQueue(None)))
        return {tuple(sample.labels.values()): sample.value for sample in found if sample.name == name}

    async def reconcile(key):
        del phases[key]
        return 3

    assert len(scrape("hotseat_modelserver_phase")) == 2
    job = metrics.counted(reconcile)
    assert asyncio.run(job(("a", "gone"))) == 3
    for _ in range(2):
        with pytest.raises(KeyError):
            asyncio.run(job(("a", "gone")))
    phases["a", "chat"] = "Ready"
    assert scrape("hotseat_modelserver_phase") == {("chat", "a", "Ready"): 1}
    assert scrape("hotseat_operator_reconciles_total") == {("succeeded",): 1, ("failed",): 2}
    assert scrape("hotseat_operator_reconcile_seconds_count") == {(): 3}
