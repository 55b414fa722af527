"""The router's command in front of two real servers, with a client that never retries."""

import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import pytest

from hotseat_spec.routing import Endpoint, ListedModel, Routes
from tests.support.server import Server, wait_for


def start_replica(stack, folder, model, name):
    with socket.create_server(("127.0.0.1", 0)) as free:
        status_port = free.getsockname()[1]
    flags = ["--served-model-name", "chat", "--api-keys-dir", folder / "keys", "--status-port", status_port]
    server = stack.enter_context(Server(folder, model, *flags, "--cpu-threads", 1, key="secret"))
    return server, Endpoint(name=name, address="127.0.0.1", port=httpx.URL(server.url).port, status_port=status_port)


def test_from_zero_through_a_lost_replica_to_a_drain(tmp_path, tiny):
    routes, log = tmp_path / "routes", tmp_path / "router.log"
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/key").write_text("secret")

    def route(*pods):
        routes.write_text(Routes(name="team", pods=pods, models=[ListedModel(name="chat")]).to_json())

    def chat(*texts, **fields):
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        return client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=4, **fields)

    route()
    with ExitStack() as stack:
        flags = ["--routes", routes, "--api-keys-dir", tmp_path / "keys", "--port=0", "--status-port=0"]
        router = subprocess.Popen(
            [sys.executable, "-m", "hotseat_router", *flags], stderr=stack.enter_context(log.open("w"))
        )
        stack.callback(router.kill)
        pool = stack.enter_context(ThreadPoolExecutor(20))
        ports = wait_for(lambda: re.search(r"port (\d+), .* port (\d+)", log.read_text())).groups()
        api, probes = (
            stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)) for port in ports
        )
        client = openai.OpenAI(base_url=f"{api.base_url}/v1", api_key="secret", max_retries=0, timeout=90)
        wait_for(lambda: probes.get("/ready").is_success)

        assert [model.id for model in client.models.list()] == ["chat"]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").completions.create(model="chat", prompt="Hi")
        assert probes.get("/status").json()["requests"] == 0
        firsts = [pool.submit(chat, f"Hello {number}") for number in range(20)]
        wait_for(lambda: probes.get("/status").json()["held"] == 20)
        (one, one_at), (other, other_at) = (start_replica(stack, tmp_path, tiny, name) for name in ("one", "other"))
        route(one_at, other_at)
        assert all(each.result().usage.completion_tokens for each in firsts)

        wait_for(lambda: "hotseat_router_ready_pods 2" in probes.get("/metrics").text)
        assert client.models.retrieve("chat").max_model_len
        with pytest.raises(openai.NotFoundError, match="Valid names: chat"):
            client.completions.create(model="nope", prompt="Hi")
        for number in range(8):
            opening = f"{number} is the subject of this chat, which has a few more words to fill a block."
            whole = chat(opening).choices[0].message.content
            assert "".join(each.choices[0].delta.content or "" for each in chat(opening, stream=True)) == whole
            assert chat(opening, "Yes.", "Go on.").usage.prompt_tokens_details.cached_tokens > 0
        assert all(server.metric("vllm:request_generation_tokens_count") for server in (one, other))

        one.process.kill()
        assert all(chat(f"Hello {number}").choices for number in range(8))

        router.terminate()
        wait_for(lambda: not probes.get("/ready").is_success)
        assert client.with_raw_response.models.list().headers["connection"] == "close"
        assert chat("Still there?").choices
        assert router.wait(30) == 0
    assert "Traceback" not in log.read_text()
