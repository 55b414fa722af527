"""What a checkpoint says about generating, beside its weights."""

import logging
from pathlib import Path

from hotseat_engine.api.errors import ModelError, RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.models.files import read_json

logger = logging.getLogger(__name__)

_SAMPLERS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size")


def eos_tokens(folder: Path) -> frozenset[int]:
    """generation_config.json overrides config.json, as it does in transformers."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        fields = read_json(path) if path.exists() else {}
        if fields.get("eos_token_id") is None and isinstance(fields.get("text_config"), dict):
            fields = fields["text_config"]
        if (eos := fields.get("eos_token_id")) is not None:
            tokens = eos if isinstance(eos, list) else [eos]
            if not all(isinstance(token, int) for token in tokens):
                raise ModelError("BadConfig", f"eos_token_id in {path} must be a token id or a list of them.")
            return frozenset(tokens)
    return frozenset()


def sampling_defaults(folder: Path) -> dict[str, int | float]:
    """A value that no request could use is left out, since the model is fine without it."""
    path = folder / "generation_config.json"
    given, defaults = read_json(path) if path.exists() else {}, {}
    for theirs, ours in (*zip(_SAMPLERS, _SAMPLERS, strict=True), ("max_new_tokens", "max_tokens")):
        if given.get(theirs) is not None:
            try:
                SamplingParams(**{ours: given[theirs]})
                defaults[ours] = given[theirs] + 0  # a bool becomes the number that it stands for
            except RequestError as error:
                logger.warning("%s in %s is ignored: %s", theirs, path, error)
    return defaults


def bad_words(folder: Path, vocab_size: int) -> list[list[int]] | None:
    def is_word(word: object) -> bool:
        return isinstance(word, list) and bool(word) and all(type(t) is int and 0 <= t < vocab_size for t in word)

    words = read_json(folder / "config.json").get("bad_words_ids")
    return list(filter(is_word, words)) if isinstance(words, list) else None
