"""Times the first token of a parked SmolLM2-360M against that of a newly started llama-server.

    python -m benchmarks.wake path/to/llama-server

It needs Linux, and an otherwise idle machine. Each woken answer must have the bits that the loaded model gave.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks import models, servers

_IDLE_SECONDS = 2
_SHORT, _LONG, _NEW_TOKENS = 8, 1024, 32
# Of the settings that were tried, these start fastest. The context is the one that Hotseat has.
_LLAMA_FLAGS = ("-np", "1", "-c", "8192", "--no-warmup", "-fit", "off")


@dataclass(frozen=True)
class Answer:
    first_token_at: float
    tokens_per_second: float
    choices: list[dict]
    """The text and the logprobs."""
    cached_tokens: int


def complete(client: httpx.Client, url: str, prompt: list[int], **fields: object) -> Answer:
    body = {"model": servers.NAME, "prompt": prompt, "max_tokens": _NEW_TOKENS, "ignore_eos": True, "seed": 0}
    body |= {"temperature": 1, "stream": True, "stream_options": {"include_usage": True}} | fields
    with client.stream("POST", f"{url}/v1/completions", json=body) as response:
        response.raise_for_status()
        events = [(time.perf_counter(), json.loads(line[6:])) for line in response.iter_lines() if "data: {" in line]
    times = [at for at, event in events if event["choices"]]
    details = events[-1][1]["usage"].get("prompt_tokens_details") or {}
    choices = [choice for _, event in events for choice in event["choices"]]
    return Answer(times[0], (_NEW_TOKENS - 1) / (times[-1] - times[0]), choices, details.get("cached_tokens", 0))


def bits(answer: Answer) -> tuple[str, list[float]]:
    """A stream's events may hold any number of tokens, so they are joined."""
    logprobs = [
        each for choice in answer.choices if choice.get("logprobs") for each in choice["logprobs"]["token_logprobs"]
    ]
    assert len(logprobs) == _NEW_TOKENS
    return "".join(choice["text"] for choice in answer.choices), logprobs


def anonymous_mib(server: servers.Running) -> float:
    """Of all the server's processes, with each shared page counted once."""
    lines = "".join(Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in server.processes()).splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:")) / 1024


def parked_files(server: servers.Running) -> list[Path]:
    """They have no names, and Linux shows such a file by its inode."""
    links = [link for each in server.processes()[1:] for link in Path(f"/proc/{each.pid}/fd").iterdir()]
    return [link for link in links if link.readlink().name.startswith("#")]


def flush(files: list[Path], drop: bool) -> None:
    """Waits until the files are on the disk, and if asked drops them from the page cache."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if drop:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def await_parked(client: httpx.Client, server: servers.Running) -> None:
    deadline = time.monotonic() + 120
    while (state := client.get(f"{server.url}/status").json()["models"][0]["state"]) != "Parked":
        if state == "Unloaded" or time.monotonic() > deadline:
            raise SystemExit(f"The model was not parked. It is {state}.")
        time.sleep(0.1)
    # The state is Parked from the moment that parking starts.
    time.sleep(1)


def measure(client: httpx.Client, server: servers.Running, program: Path, rounds: int) -> dict[str, list[float]]:
    found, rng = defaultdict(list), random.Random(0)
    gguf, threads = models.gguf("360M", "F16", program), psutil.cpu_count(logical=False) or 1

    def ask(prompt: list[int], salt: str) -> tuple[float, Answer]:
        began = time.perf_counter()
        answer = complete(client, server.url, prompt, logprobs=0, cache_salt=salt)
        return answer.first_token_at - began, answer

    def ask_parked(prompt: list[int], salt: str, expected: Answer, is_cold: bool) -> tuple[float, Answer]:
        await_parked(client, server)
        found["Anonymous memory, parked (MiB)"].append(anonymous_mib(server))
        flush(parked_files(server), drop=is_cold)
        seconds, answer = ask(prompt, salt)
        assert bits(answer) == bits(expected), "The woken model gave another answer."
        return seconds, answer

    def start_llama(prompt: list[int], is_cold: bool) -> float:
        flush([gguf], drop=is_cold)
        began = time.perf_counter()
        with servers.llama(program, gguf, threads, *_LLAMA_FLAGS) as peer:
            return complete(client, peer.url, prompt).first_token_at - began

    short, long = ([rng.randrange(1000, 30000) for _ in range(count)] for count in (_SHORT, _LONG))
    _, expected_long = ask(long, "kept")
    start_llama(short, is_cold=False)
    for _ in range(rounds):
        # The first of these wakes the model, if it is parked, and leaves it time to settle.
        ask(short, uuid.uuid4().hex)
        time.sleep(_IDLE_SECONDS / 2)
        seconds, expected = ask(short, uuid.uuid4().hex)
        found["First token, loaded (s)"].append(seconds)
        found["Decode, loaded (tokens/s)"].append(expected.tokens_per_second)
        found["Anonymous memory, loaded (MiB)"].append(anonymous_mib(server))
        for where, is_cold in (("in the page cache", False), ("from the disk", True)):
            await_parked(client, server)
            # The first park's write must not slow the peer down.
            flush(parked_files(server), drop=False)
            theirs = start_llama(short, is_cold)
            ours, answer = ask_parked(short, uuid.uuid4().hex, expected, is_cold)
            found[f"First token, parked, {where} (s)"].append(ours)
            found[f"First token, new llama-server, {where} (s)"].append(theirs)
            found[f"Times as fast, {where}"].append(theirs / ours)
            found["Decode, just woken (tokens/s)"].append(answer.tokens_per_second)
        seconds, answer = ask_parked(long, "kept", expected_long, is_cold=False)
        assert answer.cached_tokens > _LONG * 0.9, "The prefix cache was lost."
        found[f"First token, parked, {_LONG} tokens seen before (s)"].append(seconds)
        found["Cached tokens of those"].append(answer.cached_tokens)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    entry = {"name": servers.NAME, "source": str(models.checkpoint("360M"))}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            servers.hotseat_with({"models": [entry], "sharing": {"idleTimeout": _IDLE_SECONDS}})
        )
        client = stack.enter_context(httpx.Client(timeout=120, trust_env=False))
        found = measure(client, server, options.llama_server, options.rounds)
    print("| Measure | Median | Range |\n|---|---|---|")
    for name, values in sorted(found.items()):
        print(f"| {name} | {statistics.median(values):.4g} | {min(values):.4g} to {max(values):.4g} |")


if __name__ == "__main__":
    main()
