"""Editing the manifest switches models, under clients that never retry. The cluster tests do so with real models."""

import shutil
import time

import pytest

from tests.support.server import Server, Traffic, manifest

pytestmark = pytest.mark.long

CHECKS = [{"prompt": "The capital of France is", "expect": "", "maxTokens": 4}]


def save_in_place(server, path, text):
    path.write_text(text)


def save_by_rename(server, path, text):
    """As vim does: for a moment there is no file at all."""
    path.rename(path.with_suffix(".bak"))
    time.sleep(0.15)
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").rename(path)


def save_half_then_the_rest(server, path, text):
    before = server.status()
    path.write_text(text[: text.index("    source")])
    status = server.wait_until(lambda status: status["error"])
    assert (status["error"]["reason"], status["serving"]) == ("InvalidSpec", before["serving"])
    # This half is a valid manifest, and names another model that exists.
    path.write_text(text[: text.index("-Instruct")])
    time.sleep(0.7)
    assert server.status()["wanted"] == before["wanted"]
    path.write_text(text)


def test_there_and_back_with_both_strategies_and_any_way_of_saving(tmp_path, tiny, other_tiny):
    first = str(shutil.copytree(tiny, tmp_path / "model-Instruct"))
    second = str(shutil.copytree(other_tiny, tmp_path / "model"))
    path = tmp_path / "chat.yaml"
    path.write_text(manifest(first))
    with Server(tmp_path, "-f", path, "--gpu-memory-utilization", "0.4") as server:
        fingerprints = {first: server.settled()["serving"]["id"]}
        with Traffic(server, clients=8) as traffic:
            traffic.wait_for_answers(fingerprints[first])
            for source, strategy, save in (
                (second, "Overlap", save_in_place),
                (first, "Overlap", save_by_rename),
                (second, "Replace", save_by_rename),
                (first, "Replace", save_half_then_the_rest),
            ):
                save(server, path, manifest(source, rollout={"strategy": strategy, "checks": CHECKS}))
                status = server.wait_until(
                    lambda status, source=source: (status["serving"] or {}).get("source") == source
                )
                assert (status["strategy"], status["error"]) == (strategy, None)
                assert fingerprints.setdefault(source, status["serving"]["id"]) == status["serving"]["id"]
                traffic.wait_for_answers(fingerprints[source])
        traffic.assert_flawless()
        assert set.union(*(answer.fingerprints for answer in traffic.answers)) == set(fingerprints.values())
        assert len(fingerprints) == 2
        assert len(server.workers()) == 1
        assert server.metric("vllm:request_success_total") == len(traffic.answers)
        print(len(traffic.answers), "answers")
