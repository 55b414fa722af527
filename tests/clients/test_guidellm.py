"""guidellm benchmarks the server with nothing but its address."""

import json

import pytest

from tests.clients.tools import run_tool
from tests.support.models import SMOL, real

pytestmark = pytest.mark.xdist_group("real model")

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 24, 12


def test_a_benchmark_succeeds_and_counts_tokens_rightly(server, tmp_path):
    counters = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
    before = [server.metric(name) for name in counters]
    run_tool(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={server.url}"),
        *("--tokenizer", f"kind=huggingface_auto,model={real(SMOL)}"),
        *("--data", f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}"),
        *("--profile", "kind=concurrent,streams=4", "--constraint", f"kind=max_requests,count={REQUESTS}"),
        *("--output", "kind=json,path=report.json", "--disable-progress"),
        cwd=tmp_path,
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals, requests = benchmark["metrics"]["request_totals"], benchmark["requests"]["successful"]
    counts = [(request["prompt_tokens"], request["output_tokens"]) for request in requests]
    print(totals, counts)

    assert totals == {"successful": REQUESTS, "errored": 0, "incomplete": 0, "total": REQUESTS}
    template = server.http.post("/v1/tokenize", json={"messages": [{"role": "user", "content": ""}]}).json()["count"]
    assert counts == [(template + PROMPT_TOKENS, OUTPUT_TOKENS)] * REQUESTS
    counted = [server.metric(name) - start for name, start in zip(counters, before, strict=True)]
    assert counted == [sum(column) for column in zip(*counts, strict=True)]
    assert all(request["output"] and request["time_to_first_token_ms"] > 0 for request in requests)
