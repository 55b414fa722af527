"""What a checkpoint says about generating, beside its weights."""

import logging

from hotseat_engine.api.errors import ModelError, RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.loading.formats.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_FILE = "generation_config.json"
_SAMPLERS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size")


def eos_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    """generation_config.json overrides config.json, as it does in transformers."""
    files = {checkpoint.path / _FILE: checkpoint.settings(_FILE), checkpoint.config_file: checkpoint.config()}
    for path, fields in files.items():
        eos, text = fields.get("eos_token_id"), fields.get("text_config")
        if eos is None and isinstance(text, dict):
            eos = text.get("eos_token_id")
        if eos is not None:
            tokens = eos if isinstance(eos, list) else [eos]
            if not all(isinstance(token, int) for token in tokens):
                raise ModelError("BadConfig", f"eos_token_id in {path} must be a token id or a list of them.")
            return frozenset(tokens)
    return frozenset()


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, int | float]:
    """A value that no request could use is left out, since the model is fine without it."""
    given, defaults = checkpoint.settings(_FILE), {}
    for theirs, ours in (*zip(_SAMPLERS, _SAMPLERS, strict=True), ("max_new_tokens", "max_tokens")):
        if given.get(theirs) is not None:
            try:
                SamplingParams(**{ours: given[theirs]})
                defaults[ours] = given[theirs] + 0  # a bool becomes the number that it stands for
            except RequestError as error:
                logger.warning("%s in %s is ignored: %s", theirs, checkpoint.path / _FILE, error)
    return defaults


def bad_words(checkpoint: Checkpoint, vocab_size: int) -> list[list[int]] | None:
    def is_word(word: object) -> bool:
        return isinstance(word, list) and bool(word) and all(type(t) is int and 0 <= t < vocab_size for t in word)

    words = checkpoint.config().get("bad_words_ids")
    return list(filter(is_word, words)) if isinstance(words, list) else None
