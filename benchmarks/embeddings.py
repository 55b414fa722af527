"""How fast texts are embedded or reranked over HTTP, beside sentence-transformers in this process.

python -m benchmarks.embeddings [--model minilm|mpnet|reranker] [flags of hotseat serve]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import httpx
import numpy
import openai
from huggingface_hub import snapshot_download

from benchmarks import servers

Run = Callable[[list[str]], object]

# Each has the number of texts for a round. With fewer, sentence-transformers would pad its batches more.
_MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", 512),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", 256),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", 512),
}
_MAX_ROUNDS = 7
_TIME_BUDGET_SECONDS = 20


def mixed_texts(words: list[str], count: int) -> list[str]:
    """From a query of three words to a passage that nearly fills all-MiniLM's 256 tokens."""
    rng = random.Random(0)
    return [" ".join(rng.choices(words, k=round(3 * 80 ** rng.random()))) for _ in range(count)]


def timed(run: Run, texts: list[str]) -> tuple[float, numpy.ndarray]:
    # This lets the other library's threads stop spinning.
    time.sleep(0.3)
    began = time.perf_counter()
    outputs = run(texts)
    return len(texts) / (time.perf_counter() - began), numpy.asarray(outputs)


def embedders(folder: Path, url: str) -> tuple[Run, Run]:
    from sentence_transformers import SentenceTransformer

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")

    def over_http(texts: list[str]) -> list[list[float]]:
        return [each.embedding for each in client.embeddings.create(model=servers.NAME, input=texts).data]

    return SentenceTransformer(str(folder)).encode, over_http


def rerankers(folder: Path, url: str, query: str) -> tuple[Run, Run]:
    import torch
    from sentence_transformers import CrossEncoder

    # This model's config asks for logits.
    model = CrossEncoder(str(folder), activation_fn=torch.nn.Sigmoid())
    client = httpx.Client(base_url=url, timeout=300, trust_env=False)

    def over_http(texts: list[str]) -> list[float]:
        results = client.post("/v1/rerank", json={"query": query, "documents": texts}).json()["results"]
        return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]

    return lambda texts: model.predict([(query, text) for text in texts]), over_http


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", choices=_MODELS, default="minilm")
    options, flags = parser.parse_known_args()
    (repo, count), reranks = _MODELS[options.model], options.model == "reranker"
    folder = Path(snapshot_download(repo, allow_patterns=["*.json", "model.safetensors", "vocab.txt"]))
    words = [word for word in (folder / "vocab.txt").read_text().split()[2000:9000] if word.isalpha()]
    texts = mixed_texts(words, count)
    with servers.hotseat(folder, *flags) as server:
        query = " ".join(texts[0].split()[:8])
        in_process, over_http = rerankers(folder, server.url, query) if reranks else embedders(folder, server.url)
        for run in (in_process, over_http):
            run(texts[: count // 16])
        ratios: list[float] = []
        began = time.monotonic()
        while len(ratios) < _MAX_ROUNDS and time.monotonic() - began < _TIME_BUDGET_SECONDS:
            (theirs, expected), (ours, found) = timed(in_process, texts), timed(over_http, texts)
            ratios.append(ours / theirs)
            print(f"sentence-transformers {theirs:.0f} texts/s, Hotseat over HTTP {ours:.0f}: {ratios[-1]:.2f}x")
    print(f"Median {statistics.median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}")
    if reranks:
        print(f"The largest difference between two scores is {numpy.abs(expected - found).max():.1e}")
    else:
        print(f"The lowest cosine between the two is {(expected * found).sum(1).min():.6f}")


if __name__ == "__main__":
    main()
