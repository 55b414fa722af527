"""Keys, CORS, TLS, a root path, middleware and the log, on one server that has an old command line."""

import json
import ssl
from pathlib import Path

import httpx
import pytest
import trustme

from hotseat_server.cli.arguments import make_parser
from hotseat_server.cli.setup import make_setup
from hotseat_spec.manifest import SpecError
from tests.support.server import Server

KEYS = ("flag-secret-1", "flag-secret-2", "aphrodite-secret", "vllm-secret", "hotseat-secret", "admin-secret")
ORIGIN = {"Origin": "https://app.example"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny):
    folder, authority = tmp_path_factory.mktemp("access"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    trust = ssl.create_default_context(cafile=folder / "ca.pem")
    authority.issue_cert("client.example").configure_cert(trust)
    arguments = [
        *("--model", tiny, "--api-keys", f"{KEYS[0]},{KEYS[1]}", "--root-path", "/llm", "--uvicorn-log-level", "info"),
        *("--ssl-certfile", folder / "cert.pem", "--ssl-keyfile", folder / "key.pem"),
        *("--ssl-ca-certs", folder / "ca.pem", "--ssl-cert-reqs", 2),
        *(
            "--allowed-origins",
            json.dumps([ORIGIN["Origin"]]),
            "--allowed-methods",
            "GET",
            "POST",
            "--allow-credentials",
        ),
        *("--middleware", "owner_middleware.stamp", "--middleware", "owner_middleware.Teapot"),
        *("--request-log-format", "json", "--log-prompts", "--max-log-len", 5, "--return-tokens-as-token-ids"),
        *(
            "--tokenizer-mode",
            "slow",
            "--enable-lora",
            "--enable-prompt-adapter",
            "--enable-auto-tool-choice",
            "--uvloop",
        ),
        *("--enable-prefix-caching", "--launch-kobold-api", "--disable-frontend-multiprocessing"),
    ]
    env = dict(
        zip(("APHRODITE_API_KEY", "VLLM_API_KEY", "HOTSEAT_API_KEYS", "APHRODITE_ADMIN_KEY"), KEYS[2:], strict=True)
    )
    env |= {"SERVE_KOBOLD_LITE_UI": "0", "PYTHONPATH": str(Path(__file__).parent)}
    with Server(folder, *arguments, env=env, key=KEYS[0], verify=trust) as server:
        server.settled()
        with httpx.Client(base_url=server.url, verify=trust, trust_env=False) as server.keyless:
            server.ca = folder / "ca.pem"
            yield server
        assert not any(key in server.log for key in KEYS)


@pytest.mark.parametrize("key", KEYS)
def test_every_key_opens_ordinary_routes_in_either_header(guarded, key):
    for headers in ({"Authorization": f"bearer {key}"}, {"x-api-key": key}):
        assert guarded.keyless.get("/v1/models", headers=headers).status_code == 200
    assert guarded.keyless.get(f"/v1/models?key={key}", headers={"x-api-key": key[:-1]}).status_code == 401


def test_only_probes_metrics_docs_and_kobolds_greetings_need_no_key(guarded):
    document = guarded.keyless.get("/openapi.json").json()
    routes = [(method, path) for path, methods in document["paths"].items() for method in methods]
    opened = {path for method, path in routes if guarded.keyless.request(method, path).status_code != 401}
    kobold = {"v1/model", "v1/info/version", "v1/config/max_length", "v1/config/max_context_length"}
    kobold |= {"extra/version", "extra/true_max_context_length", "extra/preloadstory"}
    own = {"/health", "/ready", "/metrics", "/version", "/.well-known/serviceinfo"}
    assert opened == own | {f"/api/{path}" for path in kobold}
    assert [guarded.keyless.get(path).status_code for path in ("/docs", "/redoc", "/")] == [200, 200, 404]
    assert guarded.keyless.get("/api/extra/version").json()["protected"] is True
    assert guarded.keyless.get("/api/v1/model").json() == {"result": "hotseat/protected-model"}
    assert guarded.http.get("/api/v1/model").json() == {"result": "hotseat/tiny"}
    assert guarded.keyless.post("/api/v1/generate").json()["detail"]["type"] == "unauthorized"


def test_admin_routes_need_the_admin_key(guarded):
    assert guarded.keyless.delete("/v1/model/unload").json()["status"] == "error"
    assert guarded.http.delete("/v1/model/unload").status_code == 403
    assert guarded.keyless.post("/v1/model/load", json={}, headers={"x-api-key": KEYS[-1]}).status_code == 400


def test_cors_has_a_keyless_preflight_and_covers_errors(guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    asking["Access-Control-Request-Private-Network"] = "true"
    preflight = guarded.keyless.options("/v1/completions", headers=ORIGIN | asking)
    errors = [client.post("/v1/completions", headers=ORIGIN) for client in (guarded.keyless, guarded.http)]
    assert [response.status_code for response in (preflight, *errors)] == [200, 401, 400]
    for response in (preflight, *errors):
        assert response.headers["access-control-allow-origin"] == ORIGIN["Origin"]
        assert response.headers["access-control-allow-credentials"] == "true"
    for other in ({"Origin": "https://other.example"}, {"Access-Control-Request-Method": "DELETE"}):
        assert guarded.keyless.options("/v1/completions", headers=ORIGIN | asking | other).status_code == 400


def test_tls_needs_the_clients_certificate(guarded):
    assert guarded.url.startswith("https://")
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{guarded.url}/health", verify=ssl.create_default_context(cafile=guarded.ca), trust_env=False)


def test_routes_answer_with_the_root_path_and_without(guarded):
    assert [guarded.http.get(f"{root}/v1/models").status_code for root in ("", "/llm", "/llm/llm")] == [200, 200, 404]
    assert [guarded.keyless.get(f"/llm{path}").status_code for path in ("/health", "/v1/models")] == [200, 401]
    assert "/llm/openapi.json" in guarded.keyless.get("/docs").text
    assert guarded.keyless.get("/.well-known/serviceinfo").json()["api"]["openai"]["rel_url"] == "/llm/v1"


def test_under_the_root_path_each_key_has_its_own_responses_and_messages_keep_their_errors(guarded):
    name = guarded.http.post("/llm/v1/responses", json={"input": "Hi", "max_output_tokens": 1}).json()["id"]
    found = [guarded.keyless.get(f"/llm/v1/responses/{name}", headers={"x-api-key": key}) for key in KEYS[:2]]
    assert sorted(each.status_code for each in found) == [200, 404]
    assert guarded.keyless.post("/llm/v1/messages").json()["error"]["type"] == "authentication_error"


def test_the_owners_middleware_runs(guarded):
    assert guarded.keyless.get("/tea").status_code == 418
    streamed = guarded.complete(stream=True)
    assert (streamed.headers["x-stamp"], streamed.text.endswith("data: [DONE]\n\n")) == ("function", True)


def test_each_request_logs_a_line_with_the_start_of_its_prompt(guarded):
    answer = guarded.complete(prompt="Hello there", logprobs=0, ignore_eos=True)
    assert answer.json()["choices"][0]["logprobs"]["tokens"][0].startswith("token_id:")
    line = json.loads(guarded.wait_for_log(rf"(?m)^.*{answer.headers['x-request-id']}.*$")[0])
    expected = {"status": 200, "revision": answer.json()["system_fingerprint"], "prompt": "Hello"}
    assert line.items() >= (expected | {"prompt_tokens": 11, "completion_tokens": 4, "finish_reason": "length"}).items()
    assert 0 < line["first_token_seconds"] <= line["seconds"]


def test_switches_that_are_not_needed_get_a_notice(guarded):
    assert guarded.log.count("is not needed here") == 7
    assert "--tokenizer-mode has no effect" in guarded.log
    assert "Started server process" in guarded.log


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["m", "--api-keys", ""], "is empty"),
        (["m", "--admin-key", " "], "is empty"),
        (["m", "--ssl-keyfile", "k"], "need --ssl-certfile"),
        (["m", "--ssl-certfile", "/nowhere"], "--ssl-certfile and --ssl-keyfile cannot be used"),
        (["m", "--ssl-certfile", "c", "--ssl-cert-reqs", "2"], "needs --ssl-ca-certs"),
        (["m", "--middleware", "no.such"], "cannot be imported"),
        (["m", "--middleware", "json.dumps"], "neither a class nor an async function"),
        (["m", "--metric-labels", "le"], "sets itself"),
        (["m", "--models", "other"], "needs --allow-inline-model-loading"),
        (["-f", "chat.yaml", "--allow-inline-model-loading"], "where a manifest says"),
        (["--allow-inline-model-loading", "--models", "gone.yaml"], "gone.yaml cannot be read"),
        (["--allow-inline-model-loading", "--models", "/a/same", "/b/same"], "have the name same"),
        (["--api-key", "secret", "org/model"], "may have been taken for a key"),
        (["--dtype", "float16"], "no MODEL"),
    ],
)
def test_a_command_line_that_cannot_work_says_why(arguments, words):
    with pytest.raises(SpecError, match=words):
        make_setup(make_parser().parse_args(["serve", *arguments]), {}, None, None)
