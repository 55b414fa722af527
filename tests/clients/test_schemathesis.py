"""No request that schemathesis makes from /openapi.json, valid or not, gets a 5xx.

test_rag.py does the same for the routes that need an embedding model or a reranker.
"""

import json
import re
from collections import Counter

import pytest

from tests.clients.tools import HERE, run_tool
from tests.support.server import Server

pytestmark = pytest.mark.xdist_group("fuzzing")

EXAMPLES = 50
GENERATING = (
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/api/v1/generate", "/api/extra/generate/stream"),
)


@pytest.fixture(scope="module")
def small(tmp_path_factory, tiny):
    flags = ("--admin-key", "root", "--request-log-format", "json", "--cpu-threads", 1)
    with Server(tmp_path_factory.mktemp("fuzzing"), tiny, *flags, key="root", env={"HF_HUB_OFFLINE": "1"}) as server:
        server.settled()
        yield server


# A negative body gets a 200 where the server is more lenient than its schema, or the hook left out the wrong field.
@pytest.mark.parametrize(("mode", "min_share"), [("positive", 0.4), ("negative", 0.2)])
def test_no_server_error(small, tmp_path, mode, min_share):
    engines, start = small.workers(), len(small.log)
    run_tool(
        *("schemathesis", "run", f"{small.url}/openapi.json", "--header", "Authorization: Bearer root"),
        *("--mode", mode, "--seed", 1, "--phases", "fuzzing", "--max-examples", EXAMPLES),
        *("--checks", "not_a_server_error", "--generation-database", "none", "--suppress-health-check", "all"),
        # A load would look for random names on the hub and the disk, and an unload would make the rest 503.
        *("--exclude-path-regex", "^/v1/(model/|lora/load|soft_prompt/load|load_lora_adapter)"),
        cwd=tmp_path,
        env={"SCHEMATHESIS_HOOKS": str(HERE / "schemathesis_hooks.py")},
    )
    log = small.log[start:]
    lines = [json.loads(line) for line in re.findall(r'\{.*"path".*\}$', log, re.MULTILINE)]
    statuses = {path: Counter(line["status"] for line in lines if line["path"] == path) for path in GENERATING}
    print(Counter(line["status"] for line in lines), statuses)

    assert max(line["status"] for line in lines) < 500
    # Over all routes, since one route's share swings with any change to the schema.
    answered = sum(counts[200] for counts in statuses.values())
    assert answered >= min_share * EXAMPLES * len(GENERATING), "too few requests reached the engine"
    assert all(counts[200] and (counts[400] or mode == "positive") for counts in statuses.values()), statuses
    assert "Traceback" not in log
    assert small.workers() == engines
