"""`hotseat batch` as a process: on its own engine, under signals, on a terminal, and with a real object store."""

import os
import pty
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
from openai.types import CreateEmbeddingResponse

from tests.support.batch import COMMAND, choices, echo, in_process, jsonl, request, results, started
from tests.support.embedders import write_tiny_embedder
from tests.support.faulty import faulty
from tests.support.models import SMOL
from tests.support.server import manifest, wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/batch/requests.jsonl"


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def finish(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, check=False, **options)


@pytest.mark.xdist_group("real model")
def test_its_own_engine_answers_as_a_server_does(server, tmp_path):
    more = jsonl(
        request("sampled", n=2, temperature=1, seed=3, logprobs=2),
        request("guided", guided_choice=["yes", "no"]),
        request("long", max_tokens=10**6),
        request("embed", url="/v1/embeddings", input="x"),
    )
    content = EXAMPLE.read_bytes() + more.encode()
    own = finish("-i", "-", "-o", "-", "--model", SMOL, "--dtype", "float32", "--cpu-threads", 1, input=content)
    served = finish("-i", "-", "-o", "/dev/stdout", "--server", server.url, input=content)
    assert (own.returncode, served.returncode) == (3, 3), own.stderr + served.stderr
    assert len(choices(own.stdout)) == 5
    assert choices(own.stdout) == choices(served.stdout)
    assert "Paris" in choices(own.stdout)["capital"][0]["message"]["content"]
    ours, theirs = ({each["id"]: each["error"] for each in results(run.stdout)} for run in (own, served))
    assert ours == theirs


def test_a_batch_outlives_its_engine_and_is_resumed_after_a_kill(tiny, tmp_path):
    source, output, log, total = tmp_path / "in", tmp_path / "out", tmp_path / "log", 600
    source.write_text(jsonl(*(request(str(number), max_tokens=24, ignore_eos=True) for number in range(total))))
    arguments = ("-i", source, "-o", output, "--resume", tiny, "--max-num-seqs", 2, "--cpu-threads", 1)
    with log.open("w") as errors, started(*arguments, "--enable-metrics", "--port", 0, stderr=errors) as batch:
        wait_for(lambda: count_lines(output))
        (standby,) = psutil.Process(batch.pid).children()
        (engine,) = standby.children()
        engine.kill()
        wait_for(lambda: "Serving the last good revision" in log.read_text())
        metrics = httpx.get(re.search(r"Metrics: (\S+)", log.read_text())[1], trust_env=False).text
        before = count_lines(output)
        wait_for(lambda: count_lines(output) > before + 10)
        batch.kill()
    assert f"hotseat_batch_requests {total}.0" in metrics
    assert "hotseat_engine_deaths_total 1.0" in metrics
    assert re.search(r'hotseat_batch_results_total\{result="succeeded"\} [1-9]', metrics)
    wait_for(lambda: not standby.is_running() or standby.status() == psutil.STATUS_ZOMBIE)
    first = output.read_bytes()
    assert first.count(b"\n") < total
    again = finish(*arguments)
    assert again.returncode == 0, again.stderr
    assert output.read_bytes().startswith(first[: first.rindex(b"\n")])
    assert len(results(output.read_bytes())) == len(choices(output.read_bytes())) == total
    assert b"\x1b" not in again.stderr


def test_embeddings_from_a_manifest_with_a_bar_on_a_terminal(tmp_path):
    file, source, output = tmp_path / "model.yaml", tmp_path / "in", tmp_path / "out"
    file.write_text(manifest(write_tiny_embedder(tmp_path / "embedder")))
    source.write_text(jsonl(request("a") | {"url": "/v1/embeddings", "body": {"model": "chat", "input": ["x", "y"]}}))
    ours, theirs = pty.openpty()
    with started("-i", source, "-o", output, "-f", file, stderr=theirs, env={"TERM": "xterm"}) as batch:
        os.close(theirs)
        screen = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while part := terminal.read(4096):
                screen += part
        assert batch.wait() == 0, screen
    assert re.search(rb"Requests .*0/1.* 0 failed", screen)
    (result,) = results(output.read_bytes())
    first, second = CreateEmbeddingResponse.model_validate(result["response"]["body"]).data
    assert len(first.embedding) == 48
    assert first.embedding != second.embedding


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_keeps_what_finished_and_is_no_success(number, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    source.write_text(jsonl(*map(request, "abc")))

    def answer(call):
        return batch.wait() and None if b"After c" in call.body else echo(call)

    with faulty(answer) as url, started("-i", source, "-o", output, "--server", url, stderr=subprocess.PIPE) as batch:
        wait_for(lambda: count_lines(output) == 2)
        batch.send_signal(number)
        assert b"Stopped by a signal. 2 of 3 requests done" in batch.stderr.read()
        assert batch.wait() == 128 + number
    assert sorted(choices(output.read_bytes())) == ["a", "b"]


def test_signed_urls_of_a_real_store(s3, tmp_path, capsys):
    def signed(action, key):
        return s3.client.generate_presigned_url(action, {"Bucket": "models", "Key": key})

    def stored():
        return s3.client.get_object(Bucket="models", Key="out.jsonl")["Body"].read()

    s3.client.put_object(Bucket="models", Key="in.jsonl", Body=jsonl(*map(request, "abc")).encode())
    places = ("-i", signed("get_object", "in.jsonl"), "-o", signed("put_object", "out.jsonl"), "--state-dir", tmp_path)
    with faulty(echo) as url:
        assert in_process(*places, "--server", url) == 0
        assert sorted(choices(stored())) == ["a", "b", "c"]
        s3.client.put_object(Bucket="models", Key="out.jsonl", Body=b"precious")
        assert in_process(*places, "--server", url) == 1
        assert "exists, and was not replaced" in capsys.readouterr().err
        assert stored() == b"precious"
        assert in_process(*places, "--server", url, "--overwrite") == 0
        assert len(choices(stored())) == 3
