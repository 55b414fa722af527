"""What goes into an embedding model and what comes out, with no torch."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from hotseat_engine.api.errors import RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.spec.prepared import Prepared
from hotseat_engine.tokenization.tokenizer import Tokenizer

# Pods store and compare the ids that these three go into, so a change would make every model look like another.
_SAMPLES = 1024
_SAMPLE_BYTES = 4096
_PROBE = "A Quick café, 12 naïve foxes; 你好, мир!"


class Tokenized(NamedTuple):
    tokens: list[int]
    text_start: int
    """As in SamplingParams."""


def with_params(inputs: Sequence[Tokenized], priority: int = 0) -> list[tuple[list[int], SamplingParams]]:
    starts = {each.text_start for each in inputs}
    params = {start: SamplingParams(priority=priority, text_start=start) for start in starts}
    return [(each.tokens, params[each.text_start]) for each in inputs]


def tokenize_inputs(
    prepared: Prepared,
    tokenizer: Tokenizer,
    inputs: Sequence[str | Sequence[int]],
    max_tokens: int | None = None,
    prompt_name: str | None = None,
) -> list[Tokenized]:
    """Each input's tokens, checked. With `max_tokens`, a longer input keeps its start, as in sentence-transformers."""
    context, params = prepared.plan.max_model_len, SamplingParams()
    prompt, text_start = _prompt(prepared, tokenizer, prompt_name)
    texts = [prompt + start_of(text, tokenizer, context) for text in inputs if isinstance(text, str)]
    encodings = iter(tokenizer.backend.encode_batch_fast(texts))
    closing, prompts = _closing_tokens(tokenizer), []
    for index, given in enumerate(inputs):
        tokens = next(encodings).ids if isinstance(given, str) else list(given)
        if max_tokens is not None and len(tokens) > (count := min(max_tokens, context)):
            # Closing tokens such as [SEP] stay, since the model pools by one or has never seen a text without it.
            kept = closing if len(closing) < count and tokens[len(tokens) - len(closing) :] == closing else []
            tokens = tokens[: count - len(kept)] + kept
        try:
            prepared.check(tokens, params)
        except RequestError as error:
            raise RequestError(f"Input {index} cannot be embedded. {error}", "input", error.code) from None
        prompts.append(Tokenized(tokens, text_start if isinstance(given, str) else 0))
    return prompts


def check_dimensions(prepared: Prepared, dimensions: int | None) -> None:
    size = prepared.config.vector_size
    if dimensions is not None and not 1 <= dimensions <= size:
        raise RequestError(f"dimensions must be from 1 to this model's {size}, not {dimensions}.", "dimensions")


def as_matrix(prepared: Prepared, embeddings: Sequence[bytes], dimensions: int | None = None) -> NDArray[numpy.float32]:
    """A row for each embedding. A vector that is cut to `dimensions` is normalised again, if the model normalises."""
    config = prepared.config
    matrix = numpy.frombuffer(bytearray().join(embeddings), "<f4").reshape(len(embeddings), config.vector_size)
    if dimensions in (None, config.vector_size):
        return matrix
    matrix = matrix[:, :dimensions].copy()
    if config.pooling is not None and config.pooling.normalize:
        matrix /= numpy.maximum(numpy.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
    return matrix


def vector_space(prepared: Prepared) -> str | None:
    """An id that two embedding models share if they give the same vectors, wherever and however they run.

    Training changes nearly every byte of a matrix, so it is enough to hash samples of the weights.
    """
    if (pooling := prepared.config.pooling) is None or pooling.reranks:
        return None
    tokens = Tokenizer(prepared.tokenizer, prepared.plan.max_model_len).encode_all(_PROBE)
    digest = hashlib.sha256(f"{pooling.mode} {pooling.normalize} {tokens}".encode())
    # A model with none of these keeps the id that it had before they were supported.
    if pooling.dense or pooling.default_prompt or pooling.dimensions:
        activations = [dense.activation for dense in pooling.dense]
        digest.update(f"{activations} {pooling.default_prompt} {pooling.pools_prompt} {pooling.dimensions}".encode())
    for path in sorted(prepared.weight_files):
        size = Path(path).stat().st_size
        with Path(path).open("rb", buffering=0) as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def start_of(text: str, tokenizer: Tokenizer, context: int) -> str:
    """Tokenizing takes hundreds of bytes for each character, so a huge text is cut to well over a context first."""
    size = 16 * context
    while size < len(text):
        if len(tokenizer.encode_all(text[:size], False)) > 2 * context:
            return text[:size]
        size *= 2
    return text


def _prompt(prepared: Prepared, tokenizer: Tokenizer, name: str | None) -> tuple[str, int]:
    """The text that goes before each input, and how many of an input's first tokens are not pooled."""
    pooling = prepared.config.pooling
    assert pooling is not None
    if name is not None and name not in pooling.prompts:
        known = ", ".join(pooling.prompts) or "none"
        raise RequestError(f"This model has no prompt named {name[:80]!r}. It has {known}.", "prompt_name")
    prompt = pooling.default_prompt if name is None else pooling.prompts[name]
    if pooling.pools_prompt or not prompt:
        return prompt, 0
    return prompt, len(tokenizer.encode_all(prompt)) - len(_closing_tokens(tokenizer))


def _closing_tokens(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts after a text, such as [SEP]."""
    encoding = tokenizer.backend.encode("a")
    count = (*reversed(encoding.special_tokens_mask), 0).index(0)
    return list(encoding.ids[len(encoding.ids) - count :])
