"""How fast 512 texts are embedded over HTTP, beside sentence-transformers in this process.

python -m benchmarks.embeddings [flags of hotseat serve]
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy
import openai
from huggingface_hub import snapshot_download

from benchmarks import servers

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TEXTS = 512
_MAX_ROUNDS = 7
_TIME_BUDGET_SECONDS = 20


def mixed_texts(words: list[str]) -> list[str]:
    """From a query of three words to a passage that nearly fills the model's 256 tokens."""
    rng = random.Random(0)
    return [" ".join(rng.choices(words, k=round(3 * 80 ** rng.random()))) for _ in range(_TEXTS)]


def timed(embed: Callable[[list[str]], object], texts: list[str]) -> tuple[float, numpy.ndarray]:
    # This lets the other library's threads stop spinning.
    time.sleep(0.3)
    began = time.perf_counter()
    vectors = embed(texts)
    return len(texts) / (time.perf_counter() - began), numpy.asarray(vectors)


def main() -> None:
    folder = Path(snapshot_download(_MODEL, allow_patterns=["*.json", "model.safetensors", "vocab.txt"]))
    texts = mixed_texts([word for word in (folder / "vocab.txt").read_text().split()[2000:9000] if word.isalpha()])
    with servers.hotseat(folder, *sys.argv[1:]) as server:
        from sentence_transformers import SentenceTransformer

        encode = SentenceTransformer(str(folder)).encode
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

        def over_http(texts: list[str]) -> list[list[float]]:
            return [each.embedding for each in client.embeddings.create(model=servers.NAME, input=texts).data]

        for embed in (encode, over_http):
            embed(texts[:32])
        ratios, began = [], time.monotonic()
        while len(ratios) < _MAX_ROUNDS and time.monotonic() - began < _TIME_BUDGET_SECONDS:
            (theirs, expected), (ours, found) = timed(encode, texts), timed(over_http, texts)
            ratios.append(ours / theirs)
            print(f"sentence-transformers {theirs:.0f} texts/s, Hotseat over HTTP {ours:.0f}: {ratios[-1]:.2f}x")
    print(f"Median {statistics.median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}")
    print(f"The lowest cosine between the two is {(expected * found).sum(1).min():.6f}")


if __name__ == "__main__":
    main()
