"""The example that chats, embeds and reranks on one URL, and schemathesis on that server's routes for retrieval."""

import json
import re
from collections import Counter

import pytest

from tests.clients.tools import HERE, ROOT, run_tool
from tests.support.embedders import MARCO, MINI
from tests.support.models import SMOL, real
from tests.support.server import Server

pytestmark = pytest.mark.xdist_group("rag")

ROUTES = ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score", "/v1/embeddings")


@pytest.fixture(scope="module")
def rag(tmp_path_factory):
    for repo in (SMOL, MINI, MARCO):
        real(repo)
    flags = ("-f", ROOT / "examples/rag.yaml", "--request-log-format", "json")
    with Server(tmp_path_factory.mktemp("rag"), *flags) as server:
        server.wait_until(lambda status: status["ready"])
        yield server


def test_the_langchain_example_answers_from_the_right_note(rag, tmp_path):
    script, env = ROOT / "examples/rag.py", {"OPENAI_BASE_URL": f"{rag.url}/v1"}
    printed = run_tool("python", script, "When does the library close on Sundays?", cwd=tmp_path, env=env)
    source, answer = printed.split("Answer:")
    print(source, answer)
    assert source == "Source (1.00): On Sundays the library closes at 4 pm.\n"
    assert "4 pm" in answer


def test_schemathesis_finds_no_server_error(rag, tmp_path):
    start = len(rag.log)
    run_tool(
        *("schemathesis", "run", f"{rag.url}/openapi.json", "--include-path-regex", "(rerank|score|embeddings)$"),
        *("--mode", "all", "--seed", 1, "--phases", "fuzzing", "--max-examples", 20),
        *("--checks", "not_a_server_error", "--generation-database", "none", "--suppress-health-check", "all"),
        cwd=tmp_path,
        env={"SCHEMATHESIS_HOOKS": str(HERE / "schemathesis_hooks.py")},
    )
    lines = [json.loads(line) for line in re.findall(r'\{.*"path".*\}$', rag.log[start:], re.MULTILINE)]
    statuses = {path: Counter(line["status"] for line in lines if line["path"] == path) for path in ROUTES}
    print(statuses)
    assert all(counts[200] and counts[400] and max(counts) < 500 for counts in statuses.values())
    assert "Traceback" not in rag.log
