import json

import pytest

from tests.clients.tools import HERE, run_tool
from tests.support.models import SMOL

pytestmark = pytest.mark.xdist_group("real model")


def test_chat_open_ai_invokes_streams_and_gets_structure(server, tmp_path):
    answers = json.loads(run_tool("python", HERE / "langchain_client.py", f"{server.url}/v1", SMOL, cwd=tmp_path))
    print(answers)

    assert "Paris" in answers["invoke"]["text"]
    assert all(answers["invoke"]["usage"].values())
    assert answers["stream"] == answers["invoke"]
    assert answers["structured"]["city"] == "Paris"
    (call,) = answers["tool"]["calls"]
    assert (call["name"], set(call["args"])) == ("Capital", {"city", "is_large"})
    assert answers["streamed tool"] == answers["tool"]
