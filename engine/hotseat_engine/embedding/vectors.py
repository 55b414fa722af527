"""What goes into an embedding model and what comes out, with no torch."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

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


def tokenize_inputs(
    prepared: Prepared, tokenizer: Tokenizer, inputs: Sequence[str | Sequence[int]], max_tokens: int | None = None
) -> list[list[int]]:
    """Each input's tokens, checked. With `max_tokens`, a longer input keeps its start, as in sentence-transformers."""
    context, params = prepared.plan.max_model_len, SamplingParams()
    texts = [_start_of(text, tokenizer, context) for text in inputs if isinstance(text, str)]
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
        prompts.append(tokens)
    return prompts


def check_dimensions(prepared: Prepared, dimensions: int | None) -> None:
    if dimensions is not None and not 1 <= dimensions <= (size := prepared.config.hidden_size):
        raise RequestError(f"dimensions must be from 1 to this model's {size}, not {dimensions}.", "dimensions")


def as_matrix(prepared: Prepared, embeddings: Sequence[bytes], dimensions: int | None = None) -> NDArray[numpy.float32]:
    """A row for each embedding. A vector that is cut to `dimensions` is normalised again, if the model normalises."""
    config = prepared.config
    matrix = numpy.frombuffer(bytearray().join(embeddings), "<f4").reshape(len(embeddings), config.hidden_size)
    if dimensions in (None, config.hidden_size):
        return matrix
    matrix = matrix[:, :dimensions].copy()
    if config.pooling is not None and config.pooling.normalize:
        matrix /= numpy.maximum(numpy.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
    return matrix


def vector_space(prepared: Prepared) -> str | None:
    """An id that two embedding models share if they give the same vectors, wherever and however they run.

    Training changes nearly every byte of a matrix, so it is enough to hash samples of the weights.
    """
    if (pooling := prepared.config.pooling) is None:
        return None
    tokens = Tokenizer(prepared.tokenizer, prepared.plan.max_model_len).encode_all(_PROBE)
    digest = hashlib.sha256(f"{pooling.mode} {pooling.normalize} {tokens}".encode())
    for path in sorted(prepared.weight_files):
        size = Path(path).stat().st_size
        with Path(path).open("rb", buffering=0) as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _start_of(text: str, tokenizer: Tokenizer, context: int) -> str:
    """Tokenizing takes hundreds of bytes for each character, so a huge text is cut to well over a context first."""
    size = 16 * context
    while size < len(text):
        if len(tokenizer.encode_all(text[:size], False)) > 2 * context:
            return text[:size]
        size *= 2
    return text


def _closing_tokens(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts after a text, such as [SEP]."""
    encoding = tokenizer.backend.encode("a")
    count = (*reversed(encoding.special_tokens_mask), 0).index(0)
    return list(encoding.ids[len(encoding.ids) - count :])
