"""How `hotseat batch` reaches servers and stores: proxies, certificates, redirects and timeouts."""

import os
import socket
import ssl
import threading
from pathlib import Path

import pytest
import trustme

from hotseat_server.batch import retries, transport, urls
from tests.support.batch import choices, echo, in_process, jsonl, request
from tests.support.faulty import faulty

IN, OUT = Path("in.jsonl"), Path("out.jsonl")
TWO = jsonl(request("a"), request("b"))


@pytest.fixture(autouse=True)
def _quick_and_isolated(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(urls, "_PAUSES", (0, 0))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    IN.write_text(TWO)


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


def batch(server, *flags, source=IN, output=OUT):
    return in_process("-i", source, "-o", output, "--server", server, "--overwrite", *flags)


def store_and_server(calls):
    def answer(call):
        calls.append(call)
        return echo(call) if call.command == "POST" else (200, TWO.encode())

    return answer


def test_the_proxy_carries_all_requests_unless_no_proxy_names_the_host(monkeypatch):
    proxied, direct = [], []
    with faulty(store_and_server(proxied)) as proxy, faulty(store_and_server(direct)) as url:
        monkeypatch.setenv("http_proxy", proxy.replace("http://", "me:word@"))
        monkeypatch.setenv("all_proxy", "socks5://127.0.0.1")
        monkeypatch.setenv("no_proxy", ".svc,fd00::/8")
        assert batch(url, source=f"{url}/in", output=f"{url}/out") == 0
        assert [call.path for call in proxied] == [f"{url}/in", *[f"{url}/v1/completions"] * 2, f"{url}/out"]
        assert {call.headers["Proxy-Authorization"] for call in proxied} == {"Basic bWU6d29yZA=="}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert batch(url, source=f"{url}/in", output=f"{url}/out") == 0
    assert (len(proxied), len(direct)) == (4, 4)


@pytest.mark.parametrize(("scheme", "words"), [("http", "407 Proxy Authentication"), ("socks5", "https_proxy is not")])
def test_an_unusable_proxy_stops_the_batch_at_once(monkeypatch, capsys, closed_port, scheme, words):
    with faulty(lambda call: (407, b"")) as proxy:
        monkeypatch.setenv("https_proxy", proxy.replace("http://", f"{scheme}://me:SECRET@"))
        assert batch(f"https://127.0.0.1:{closed_port}", "--api-key", "SECRET") == 1
    said = capsys.readouterr().err
    assert f"cannot be reached: Tunnel connection failed: {words}" in said
    assert "SECRET" not in said


def test_a_private_ca_is_trusted_only_if_the_environment_names_it(monkeypatch, capsys, request):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path("ca.pem")
    request.addfinalizer(transport._tls.cache_clear)
    with faulty(store_and_server([]), tls) as url:
        assert batch(url) == batch(url, source=f"{url}/in") == 1
        assert capsys.readouterr().err.count("certificate verify failed") == 2
        monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
        transport._tls.cache_clear()
        assert batch(url, source=f"{url}/in") == 0


def test_a_download_follows_redirects_without_its_password():
    logins = []

    def store(call):
        logins.append(call.headers["Authorization"])
        return (200, TWO.encode()) if call.path == "/signed" else (302, b"", {"Location": "/signed"})

    with faulty(store) as url, faulty(echo) as server:
        assert batch(server, source=url.replace("//", "//me:word@") + "/in") == 0
    assert logins == ["Basic bWU6d29yZA==", None]


@pytest.mark.parametrize("place", ["source", "output"])
def test_a_redirect_loop_and_a_redirected_upload_fail(capsys, place):
    def store(call):
        return (200, b"Log in") if call.path == "/output-again" else (302, b"", {"Location": f"/{place}-again"})

    with faulty(store) as url, faulty(echo) as server:
        assert batch(server, **{place: f"{url}/file"}) == 1
    assert "failed: status 302 Found." in capsys.readouterr().err


def test_an_upload_keeps_its_signature_and_adds_no_header_that_one_could_cover():
    calls, target = [], "/a%2Fb%20c+d?X-Amz-Credential=k%2F1&sig=a+b%3D"
    with faulty(store_and_server(calls)) as url:
        assert batch(url, output=url + target) == 0
    upload = calls[-1]
    assert (upload.path, upload.headers["Content-Type"], upload.headers["Transfer-Encoding"]) == (target, None, None)
    assert sorted(choices(upload.body)) == ["a", "b"]


def test_nothing_ties_a_request_to_the_replica_that_answered_before():
    calls = []
    with faulty(lambda call: calls.append(call) or (*echo(call), {"Set-Cookie": "replica=1"})) as url:
        assert batch(url, "--max-concurrency", 1) == 0
    assert [(call.headers["Connection"], call.headers["Cookie"]) for call in calls] == [("close", None)] * 2


def test_a_request_that_gets_silence_is_sent_again(caplog):
    IN.write_text(jsonl(request("a")))
    silences, ended = iter([True]), threading.Event()
    with faulty(lambda call: ended.wait(60) and None if next(silences, False) else echo(call)) as url:
        code = batch(url, "--request-timeout", "200ms")
        ended.set()
    assert code == 0
    assert "Retrying after timed out." in caplog.text


def test_a_server_that_accepts_and_never_answers_stops_the_batch(capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert batch(url, "--request-timeout", "50ms", "--retry-timeout", "50ms") == 1
    assert "has answered no request for 0.05 s: timed out." in capsys.readouterr().err


def test_a_download_that_stalls_midway_fails(monkeypatch, capsys):
    monkeypatch.setattr(urls, "_TIMEOUT_SECONDS", 0.5)
    ended = threading.Event()

    def stall(call):
        call.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{")
        ended.wait(60)

    with faulty(stall) as url:
        code = batch(url, source=f"{url}/in")
        ended.set()
    assert (code, capsys.readouterr().err.endswith("timed out.\n")) == (1, True)


def test_an_upload_that_nobody_reads_fails(monkeypatch, capsys):
    monkeypatch.setattr(urls, "_TIMEOUT_SECONDS", 0.05)
    more_than_a_socket_holds = {"choices": [{"text": "a" * 8_000_000}]}
    with socket.create_server(("127.0.0.1", 0)) as silent, faulty(lambda call: (200, more_than_a_socket_holds)) as url:
        assert batch(url, output=f"http://127.0.0.1:{silent.getsockname()[1]}/out") == 1
    assert "/out failed: timed out. --resume tries the upload again" in capsys.readouterr().err


def test_a_refused_connection_is_named_for_a_host_with_several_addresses(capsys, closed_port):
    url = f"http://localhost:{closed_port}"
    assert batch(url) == batch(url, source=f"{url}/in?sig=SECRET") == 1
    assert capsys.readouterr().err.splitlines() == [
        f"hotseat: {url} cannot be reached: Connection refused. Check --server.",
        f"hotseat: GET {url}/in failed: Connection refused.",
    ]


@pytest.mark.parametrize("is_proxied", [False, True])
def test_a_url_reaches_the_store_as_it_was_signed(monkeypatch, is_proxied):
    calls, target = [], '/a/../b/./{c}`?sig="d"'
    with faulty(store_and_server(calls)) as url:
        if is_proxied:
            monkeypatch.setenv("http_proxy", url)
        assert batch(url, source=f"{url}/in{target}", output=f"{url}/out{target}") == 0
    paths = [call.path.removeprefix(url) for call in calls if call.command != "POST"]
    assert paths == [f"/in{target}", f"/out{target}"]


def test_a_tls_error_after_the_handshake_is_an_outage(monkeypatch, capsys, request):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path("ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    transport._tls.cache_clear()
    request.addfinalizer(transport._tls.cache_clear)

    def corrupt(call):
        os.write(call.connection.fileno(), b"This is no TLS record.")

    with faulty(corrupt, tls) as url:
        assert batch(url, "--retry-timeout", 0) == 1
    assert "has answered no request for 0 s: [SSL" in capsys.readouterr().err
