"""Clients that never retry."""

import threading
from dataclasses import dataclass

import openai

from tests.e2e.kube import eventually

QUESTION = "What is the capital of France?"


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: str | None
    fingerprints: frozenset[str]


def connect(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)


def chat(client, model, question=QUESTION, stream=True):
    messages = [{"role": "user", "content": question}]
    reply = client.chat.completions.create(model=model, messages=messages, max_tokens=24, temperature=0, stream=stream)
    if not stream:
        (choice,) = reply.choices
        return Answer(choice.message.content, choice.finish_reason, frozenset([reply.system_fingerprint]))
    chunks = list(reply)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    return Answer(
        text="".join(choice.delta.content or "" for choice in choices),
        finish_reason=choices[-1].finish_reason,
        fingerprints=frozenset(chunk.system_fingerprint for chunk in chunks),
    )


def ask(url, model, key="none"):
    with connect(url, key) as client:
        return chat(client, model)


def cached_tokens(url, model):
    """How many tokens of the prompt that `ask` sends come from the prefix cache."""
    with connect(url) as client:
        messages = [{"role": "user", "content": QUESTION}]
        usage = client.chat.completions.create(model=model, messages=messages, max_tokens=1).usage
    return usage.prompt_tokens_details.cached_tokens


class Traffic:
    """Clients that ask with hardly a pause. Half keep their connection, and half open a new one each time."""

    def __init__(self, url, model, clients=8, unstreamed=0):
        """`clients` stream their answers, and `unstreamed` further clients do not."""
        self.answers = []
        self.errors = []
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._ask, args=(url, model, index, index < clients))
            for index in range(clients + unstreamed)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def wait_for(self, revision):
        """Waits until that revision has written as many further answers as there are clients."""
        start = len(self.answers)

        def enough():
            assert not self.errors
            return sum(revision in answer.fingerprints for answer in self.answers[start:]) >= len(self._threads)

        eventually(enough, f"answers from revision {revision}")

    def assert_flawless(self, revisions):
        """No request failed, and each was answered to its end by just one of these revisions, all of which did."""
        print(f"{len(self.answers)} answers, {len(self.errors)} failed requests")
        assert self.errors == []
        assert all(answer.text and answer.finish_reason in ("stop", "length") for answer in self.answers)
        assert {answer.fingerprints for answer in self.answers} == {frozenset([each]) for each in revisions}

    def _ask(self, url, model, index, stream):
        with connect(url) as kept:
            client = kept.with_options(default_headers={"Connection": "close"}) if index % 2 else kept
            while not self._stop.is_set():
                try:
                    self.answers.append(chat(client, model, f"Tell me about the number {index}.", stream))
                    # A tiny model answers so fast that the clients would starve the cluster.
                    self._stop.wait(0.1)
                except Exception as error:
                    self.errors.append(error)
                    self._stop.wait(0.2)
