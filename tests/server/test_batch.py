"""`hotseat batch --server`, on a real server and on ones that fail. tests/clients has those that load a model."""

import asyncio
import email.utils
import fcntl
import io
import json
import logging
import socket
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import yaml
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion
from rich.console import Console

from hotseat_server.batch import progress, retries, urls
from hotseat_server.cli.arguments import make_parser
from hotseat_server.cli.batch import SOME_FAILED
from tests.support.batch import choices, echo, in_process, jsonl, request, results
from tests.support.faulty import faulty

IN, OUT = Path("in.jsonl"), Path("out.jsonl")
FIVE = jsonl(*map(request, "abcde"))


@pytest.fixture(autouse=True)
def _quick_and_isolated(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(urls, "_PAUSES", (0, 0))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)
    IN.write_text(FIVE)


@pytest.fixture
def said(capsys, caplog):
    return lambda: capsys.readouterr().err + caplog.text


def batch(answer, *flags, source=IN, output=OUT):
    """The exit code, and the prompts that were sent."""
    sent = []

    def note(call):
        sent.append(json.loads(call.body)["prompt"])
        return answer(call)

    with faulty(note) as url:
        return in_process("-i", source, "-o", output, "--server", url, *flags), sent


def test_every_line_gets_one_result_that_openai_can_parse(server, said):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "temperature": 0}
    IN.write_text(
        jsonl(
            request("chat") | {"url": "/v1/chat/completions", "body": chat},
            request("text", prompt="a\u2028b", echo=True),
            "",
            "{oops",
            request("text"),
            request("other model", model="gpt-4o"),
            request("bad field", max_tokens="many"),
            json.dumps(request("half", prompt="Hi \ud83d", echo=True)),
        )
    )
    assert in_process("-i", IN, "-o", OUT, "--server", f"{server.url}/v1/") == 3
    assert "7 of 7 requests done: 3 succeeded, 4 failed" in said()
    lines = results(OUT.read_bytes())
    assert [list(each) for each in lines] == [["id", "custom_id", "response", "error"]] * 7
    good = {each["custom_id"]: each["response"]["body"] for each in lines if each["error"] is None}
    direct = server.openai.chat.completions.create(model="chat", **chat)
    assert ChatCompletion.model_validate(good["chat"]).choices == direct.choices
    assert Completion.model_validate(good["text"]).choices[0].text.startswith("a\u2028b")
    assert good["half"]["choices"][0]["text"].startswith("Hi \ufffd")
    errors = [(BatchError.model_validate(each["error"]), each["response"]) for each in lines if each["error"]]
    assert sorted((error.line, error.code, response and response["status_code"]) for error, response in errors) == [
        (4, "invalid_json", None),
        (5, "duplicate_custom_id", None),
        (6, "model_not_found", 404),
        (7, "invalid_request", 400),
    ]
    assert all(error.message.startswith(f"Line {error.line}: ") for error, _ in errors)


def test_resume_completes_an_output_that_was_cut_anywhere():
    IN.write_text(jsonl(request("a"), "oops", request("a"), "oops", request("é")))
    assert batch(echo, "--max-concurrency", 1)[0] == 3
    whole = OUT.read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in sorted({0, 1, whole.rindex("é".encode()) + 1, *ends, *(end - back for end in ends for back in (1, 9))}):
        OUT.write_bytes(whole[:cut])
        kept = b"".join(whole.splitlines(True)[: sum(end <= cut + 1 for end in ends)])
        code, sent = batch(echo, "--resume")
        assert code == 3
        assert len(sent) == 2 - len(choices(kept))
        assert OUT.read_bytes().startswith(kept)
        assert sorted(OUT.read_bytes().splitlines()) == sorted(whole.splitlines())


def test_resume_follows_requests_that_moved_and_does_new_ones():
    batch(echo)
    IN.write_text(json.dumps(list(map(request, "fedcba")), indent=1), "utf-16")
    assert batch(echo, "--resume") == (0, ["After f comes"])


def test_resume_takes_the_output_of_another_program():
    OUT.write_text(jsonl({"id": "vllm-1", "custom_id": "a", "response": {"status_code": 200}, "error": None}))
    code, sent = batch(echo, "--resume")
    assert (code, sorted(sent)) == (0, [f"After {name} comes" for name in "bcde"])


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        (lambda: None, (), "out.jsonl exists. Add --resume"),
        (lambda: IN.write_text(FIVE.replace("After c", "Before c")), ("--resume",), "'c') answers a request that is"),
        (lambda: OUT.write_bytes(OUT.read_bytes() * 2), ("--resume",), "an earlier line answers too"),
        (lambda: OUT.write_text("my notes"), ("--resume",), "Line 1 of out.jsonl is not a result"),
        (lambda: OUT.write_text(FIVE), ("--resume",), "Line 1 of out.jsonl is not a result"),
        (lambda: IN.write_text("[" + FIVE[:9]), ("--overwrite",), "cannot be cut into requests"),
        (lambda: IN.write_text("\n"), ("--overwrite",), "There is no request in in.jsonl"),
        (IN.unlink, ("--overwrite",), "in.jsonl cannot be read: No such file"),
        (lambda: (IN.unlink(), IN.symlink_to(OUT)), ("--overwrite",), "The input and the output are both"),
        (lambda: None, ("--overwrite", "--dtype", "float32"), "Take out the flag for dtype"),
    ],
)
def test_a_refusal_leaves_the_output_as_it_was(change, flags, words, said):
    batch(echo)
    change()
    before = OUT.read_bytes()
    assert batch(echo, *flags) == (1, [])
    assert words in said()
    assert OUT.read_bytes() == before


def test_overwrite_starts_again():
    OUT.write_text("old\n")
    assert batch(echo, "--overwrite")[0] == 0
    assert sorted(choices(OUT.read_bytes())) == list("abcde")


def test_two_runs_cannot_share_an_output(said):
    with OUT.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert batch(echo, "--resume") == (1, [])
    assert "Another batch is writing" in said()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
def test_a_full_disk_stops_the_batch(said):
    assert batch(echo, output="/dev/full")[0] == 1
    assert "/dev/full cannot be written: No space left" in said()


def test_requests_in_flight_reach_the_bound_and_results_come_as_they_finish():
    IN.write_text(jsonl(*(request(str(number)) for number in range(12))))
    together, written = threading.Barrier(4, timeout=30), []

    def answer(call):
        written.append(OUT.read_bytes().count(b"\n"))
        together.wait()
        return echo(call)

    assert batch(answer, "--max-concurrency", 4)[0] == 0
    assert all(count > number - 4 for number, count in enumerate(sorted(written)))


@pytest.mark.parametrize("fault", [(429, {}), (503, {}), (502, b"<html>"), (500, {}), None], ids=str)
def test_a_transient_fault_is_retried(fault):
    tries = Counter()

    def answer(call):
        tries[call.body] += 1
        return fault if tries[call.body] < 3 else echo(call)

    assert batch(answer)[0] == 0
    assert len(choices(OUT.read_bytes())) == 5


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_sets_the_pause(as_date, monkeypatch):
    IN.write_text(jsonl(request("a")))
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(
        asyncio, "sleep", lambda seconds: sleep(0 if seconds > 100 and not pauses.append(seconds) else 9)
    )
    after = email.utils.formatdate(time.time() + 200, usegmt=True) if as_date else "200"
    faults = iter([(429, {}, {"Retry-After": after})])
    assert batch(lambda call: next(faults, None) or echo(call))[0] == 0
    assert len(pauses) == 1
    assert 150 < pauses[0] <= 250


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (None, "has answered no request for 0.05 s"),
        ((503, {"error": {"message": "No model."}}), "status 503: No model."),
        ((500, b""), "status 500"),
        ((500, {"error": {"message": "It died.", "code": "engine_died_twice"}}), "status 500: It died."),
        ((429, {}), "status 429"),
        ((401, {}), "Give a valid key"),
        ((404, b"no such page"), "Check that --server"),
        ((302, b"", {"Location": "/login"}), "status 302"),
        ((200, b"<html>Log in</html>"), "Check that --server"),
    ],
    ids=str,
)
def test_a_server_that_breaks_midway_leaves_the_rest_for_resume(fault, words, said):
    def answer(call):
        return echo(call) if b"After a" in call.body or b"After b" in call.body else fault

    assert batch(answer, "--max-concurrency", 1, "--retry-timeout", "50ms")[0] == 1
    assert words in (text := said())
    assert "2 of 5 requests done: 2 succeeded, 0 failed. The results are kept in out.jsonl, and --resume" in text
    code, sent = batch(echo, "--resume")
    assert (code, len(sent), len(results(OUT.read_bytes()))) == (0, 3, 5)


def test_a_500_that_only_one_request_gets_is_its_result():
    assert batch(lambda call: (500, b"Oops") if b"After c" in call.body else echo(call))[0] == 3
    (error,) = (each["error"] for each in results(OUT.read_bytes()) if each["error"])
    assert error == {"code": "server_error", "message": "Line 3: Oops", "line": 3}


def died_twice(status):
    return status, {"error": {"message": "It died twice.", "code": "engine_died_twice"}}


def test_only_a_request_that_kills_two_engines_while_it_runs_alone_gets_an_error_line():
    """At first the server blames the innocent `b`, and `d` dies in a crowd."""
    first_answers, running, company = {"b": died_twice(500), "d": died_twice(503)}, [], []

    def answer(call):
        running.append(name := json.loads(call.body)["prompt"].removeprefix("After ")[0])
        time.sleep(0.02)
        company.append((name, len(running)))
        running.remove(name)
        return died_twice(500) if name == "c" else first_answers.pop(name, None) or echo(call)

    code, sent = batch(answer, "--max-concurrency", 4)
    assert (code, sent.count("After c comes"), sorted(choices(OUT.read_bytes()))) == (3, 2, list("abde"))
    assert [dict(company)[name] for name in "bcd"] == [1, 1, 1]
    (error,) = (each["error"] for each in results(OUT.read_bytes()) if each["error"])
    assert error == {"code": "engine_died_twice", "message": "Line 3: It died twice.", "line": 3}
    assert batch(echo, "--resume") == (3, [])


def test_a_server_that_is_full_of_our_requests_is_not_given_up():
    IN.write_text(jsonl(request("a"), request("b")))
    refused, finished = threading.Event(), threading.Event()

    def answer(call):
        if b"After a" in call.body:
            refused.wait(30)
            time.sleep(0.1)
            finished.set()
        refused.set()
        return echo(call) if finished.is_set() else (429, {})

    assert batch(answer, "--retry-timeout", "10ms")[0] == 0


def test_a_server_that_was_never_there_fails_at_once_and_leaves_no_output(said):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert in_process("-i", IN, "-o", OUT, "--server", f"http://127.0.0.1:{unused.getsockname()[1]}") == 1
    assert "cannot be reached: Connection refused. Check --server." in said()
    assert not OUT.exists()


def test_the_key_comes_from_the_flag_or_our_own_variable(monkeypatch):
    def key(*flags):
        found = set()
        batch(lambda call: found.add(call.headers["Authorization"]) or echo(call), "--overwrite", *flags)
        return found

    monkeypatch.setenv("OPENAI_API_KEY", "not for this server")
    assert key() == {None}
    monkeypatch.setenv("HOTSEAT_API_KEY", "one\n")
    assert key() == {"Bearer one"}
    assert key("--api-key", "two") == {"Bearer two"}


class Store(dict):
    """Files by path. `faults` has the reply for a method, if that is to fail."""

    def __init__(self):
        super().__init__({"/in": FIVE.encode()})
        self.faults = {}

    def __call__(self, call):
        path = call.path.partition("?")[0]
        if fault := self.faults.get((call.command, path)):
            return fault
        if call.command == "GET":
            return (200, self[path]) if path in self else (404, b"")
        if path in self and call.headers["If-None-Match"] == "*":
            return 412, b""
        self[path] = call.body
        return 201, b""

    def batch(self, *flags, signature="SECRET", output="out"):
        signed = self.url.replace("//", "//me:SECRET@") + "/{}?X-Amz-Signature=" + signature
        return batch(echo, *flags, source=signed.format("in"), output=signed.format(output))


@pytest.fixture
def store(said):
    store = Store()
    with faulty(store) as store.url:
        yield store


def kept():
    return list(Path("hotseat").glob("*"))


def test_a_failed_upload_is_kept_and_resumed_with_a_fresh_signature(store, said):
    store.faults["PUT", "/out"] = 403, b"The signature SECRET has expired"
    assert store.batch()[0] == 1
    (file,) = kept()
    content = file.read_bytes()
    assert f"PUT {store.url}/out failed: status 403" in (text := said())
    assert f"are kept in {file.absolute()}" in text
    store.faults.clear()
    assert store.batch() == (1, [])
    assert store.batch("--resume", signature="SECRET2") == (0, [])
    assert (store["/out"], len(choices(content)), kept()) == (content, 5, [])
    assert "SECRET" not in text + said()


def test_a_file_at_the_url_is_replaced_only_if_asked(store, said):
    store["/out"] = b"precious\n"
    assert store.batch() == store.batch("--resume") == store.batch("--overwrite", output="in") == (1, [])
    assert kept() == []
    # As for a URL that is signed for PUT alone.
    store.faults["GET", "/out"] = 403, b""
    assert store.batch()[0] == 1
    assert "exists, and was not replaced" in said()
    store.faults.clear()
    assert store.batch("--resume") == (1, [])
    assert (store["/out"], len(choices(kept()[0].read_bytes()))) == (b"precious\n", 5)
    assert store.batch("--overwrite")[0] == 0
    assert len(choices(store["/out"])) == 5


def test_a_failed_upload_over_a_file_says_how_to_go_on(store, said):
    store["/out"], store.faults["PUT", "/out"] = b"old\n", (403, b"")
    assert store.batch("--overwrite")[0] == 1
    assert "delete that first" in said()
    store.faults.clear()
    assert store.batch("--resume") == (1, [])
    del store["/out"]
    assert (store.batch("--resume"), len(choices(store["/out"]))) == ((0, []), 5)


def test_resume_reads_the_results_at_the_url(store):
    store.batch()
    store["/out"] = start = b"".join(store["/out"].splitlines(True)[:3])
    code, sent = store.batch("--resume")
    assert (code, len(sent), len(results(store["/out"]))) == (0, 2, 5)
    assert store["/out"].startswith(start)


@pytest.mark.parametrize(
    ("fault", "words"),
    [((404, FIVE.encode()), "status 404"), ((200, FIVE.encode(), {"Content-Length": 9999}), "broke off")],
    ids=["missing", "cut short"],
)
def test_a_bad_download_runs_nothing(store, fault, words, said):
    store.faults["GET", "/in"] = fault
    assert store.batch() == (1, [])
    assert words in (text := said())
    assert "SECRET" not in text
    assert "/out" not in store


def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(caplog):
    async def briefly(showing):
        task = asyncio.create_task(showing)
        await asyncio.sleep(0)
        tally.count(False)
        await asyncio.sleep(0.02)
        task.cancel()

    tally, screen = progress.Tally(10, succeeded=2, failed=1), io.StringIO()
    asyncio.run(briefly(progress.draw_bar(tally, Console(file=screen, force_terminal=True, _environ={}))))
    assert "3/10" in screen.getvalue()
    assert "1 failed" in screen.getvalue()
    with caplog.at_level(logging.INFO):
        asyncio.run(briefly(progress.log_lines(tally, 0.001)))
    assert caplog.messages[1].startswith("5 of 10 requests done: 4 succeeded, 1 failed; ")
    assert caplog.messages[1].endswith(" to go")


def test_the_example_job_resumes_and_is_not_retried_for_bad_lines():
    (job,) = yaml.safe_load_all((Path(__file__).parents[2] / "examples/batch/job.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    arguments = make_parser().parse_args([each.replace("$(MEMORY_LIMIT)", "4096") for each in container["args"]])
    assert arguments.resume
    assert arguments.port == container["ports"][0]["containerPort"]
    assert SOME_FAILED in job["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"]
