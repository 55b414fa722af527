"""Has Prometheus' own promtool evaluate the alerts and parse the other queries."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from tests.operator.test_monitoring import FILES, shipped_queries

pytestmark = pytest.mark.skipif(not (shutil.which("promtool") or os.getenv("CI")), reason="needs promtool on the PATH")

PHASE = 'hotseat_modelserver_phase{{namespace="a", name="chat", phase="{}"}}'
SERVER = '{namespace="a", model_name="chat"}'
STATE = 'hotseat_model_state{{namespace="a", model_name="chat", state="{}"}}'
AT_REST = ("Loaded", "Parked", "Unloaded")
MOVES = 'hotseat_model_move_seconds_{}{{namespace="a", model_name="chat", move="{}"}}'
RECONCILES = 'hotseat_operator_reconciles_total{{result="{}"}}'
ONE, ZERO, RISING = "1+0x90", "0+0x90", "0+1x90"


def load(waiting, held, running):
    gauges = {"vllm:num_requests_waiting": waiting, "hotseat_held_requests": held, "vllm:num_requests_running": running}
    return {name + SERVER: f"{value}+0x90" for name, value in gauges.items()}


def responses(per_minute, metric="hotseat_responses_total", route="/v1/chat/completions", revision="", model="chat"):
    """`per_minute` is by status."""
    labels = f'namespace="a", model_name="{model}", route="{route}", revision="{revision}"'
    return {f'{metric}{{{labels}, status="{status}"}}': f"0+{rate}x90" for status, rate in per_minute.items()}


def of_revision(revision, per_minute, **labels):
    return responses(per_minute, "hotseat_revision_responses_total", revision=revision, **labels)


def routed(refusals):
    """A router with 100 requests a minute. `refusals` is by status."""
    series = {f'hotseat_router_refusals_total{{status="{status}"}}': rate for status, rate in refusals.items()}
    return {name: f"0+{rate}x90" for name, rate in (series | {"hotseat_router_requests_total": 100}).items()}


# Each alert has a minute at which it fires, series that make it fire, and series that must not.
CASES = {
    "HotseatModelServerStalled": (6, {PHASE.format("Stalled"): ONE}, {PHASE.format("Ready"): ONE}),
    "HotseatRolloutSlow": (
        61,
        {PHASE.format("Starting"): "1+0x30 stale", PHASE.format("Switching"): "_x31 1+0x60"},
        {PHASE.format("Paused"): ONE},
    ),
    "HotseatRequestsFailing": (
        12,
        responses({200: 90, 503: 10, 401: 1000}) | responses({200: 1000}, route="/v1/models"),
        responses({200: 98, 500: 2, 400: 50, 429: 50}),
    ),
    "HotseatRouterRefusing": (12, routed({503: 10}), routed({503: 2, 401: 500, 404: 50})),
    # A canary that fails only chats, among healthy replicas. Then typos, on a busy route and on an idle one.
    "HotseatRevisionFailing": (
        5,
        of_revision("new", {400: 5})
        | of_revision("new", {200: 500}, route="/v1/completions")
        | of_revision("old", {200: 500}),
        of_revision("old", {200: 5, 400: 20}) | of_revision("old", {400: 1, 429: 9, 499: 9}, route="/v1/completions"),
    ),
    "HotseatModelNotFound": (
        5,
        responses({200: 0, 404: 5}),
        responses({200: 5, 404: 20})
        | responses({404: 100}, route="unmatched")
        | responses({404: 20}, route="/v1/embeddings")
        | responses({200: 5}, route="/v1/embeddings", model="second"),
    ),
    "HotseatModelFailed": (6, {STATE.format("Failed"): ONE}, {STATE.format(each): ONE for each in AT_REST}),
    "HotseatModelsThrashing": (
        20,
        {MOVES.format("sum", "wake"): "0+15x90", MOVES.format("sum", "park"): "0+15x90"},
        {MOVES.format("sum", "wake"): "0+2x90", MOVES.format("sum", "load"): "0 200+0x90"},
    ),
    "HotseatEngineStalled": (
        4,
        {f"hotseat_engine_stalled_seconds{SERVER}": "0 0 0 30 90"},
        {f"hotseat_engine_stalled_seconds{SERVER}": "20+0x90"},
    ),
    "HotseatEngineDied": (
        20,
        {'hotseat_engine_deaths_total{pod="p"}': "0+0x18 1+0x9"},
        {'hotseat_engine_deaths_total{pod="p"}': "5 6+0x30"},
    ),
    "HotseatRequestsHeld": (
        4,
        {f"hotseat_held_requests{SERVER}": ONE},
        {
            'hotseat_held_requests{model_name="switched"}': "9 9 0 0 0",
            f"hotseat_held_requests{SERVER}": ONE,
            MOVES.format("count", "wake"): RISING,
        },
    ),
    "HotseatRequestsQueued": (16, load(waiting=8, held=0, running=64), load(waiting=12, held=9, running=40)),
    "HotseatKVCacheTooSmall": (
        17,
        {f"vllm:num_preemptions_total{SERVER}": RISING},
        {f"vllm:num_preemptions_total{SERVER}": ONE},
    ),
    "HotseatOperatorDown": (12, {"hotseat_operator_queue_depth": "0 stale"}, {"hotseat_operator_queue_depth": ZERO}),
    "HotseatReconcilesFailing": (
        17,
        {RECONCILES.format("failed"): RISING},
        {RECONCILES.format("failed"): ONE, RECONCILES.format("succeeded"): RISING},
    ),
}


def promtool(verb, content, folder):
    file = folder / "input.yaml"
    file.write_text(json.dumps(content))
    done = subprocess.run(["promtool", verb, "rules", file], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    groups = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
    assert {rule["alert"] for group in groups for rule in group["rules"]} == CASES.keys()
    tests = []
    for alert, (minute, bad, good) in CASES.items():
        query = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
        for series, at, firing in (bad, minute, 1), (bad, minute - 3, 0), (good, minute, 0):
            expectation = {"expr": query, "eval_time": f"{at}m", "exp_samples": [{"labels": "{}", "value": firing}]}
            inputs = [{"series": name, "values": values} for name, values in series.items()]
            tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [expectation]})
    promtool("test", {"rule_files": [str(FILES / "alerts.yaml")], "tests": tests}, tmp_path)


def test_every_query_parses(tmp_path):
    queries = [query.replace("$__rate_interval", "5m") for query, _ in shipped_queries()]
    rules = [{"record": f"query_{index}", "expr": query} for index, query in enumerate(queries)]
    promtool("check", {"groups": [{"name": "all", "rules": rules}]}, tmp_path)
