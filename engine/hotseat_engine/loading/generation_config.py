"""What a checkpoint says about generating, beside its weights."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hotseat_engine.api.errors import ModelError, RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import check_tokens
from hotseat_engine.loading.formats.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_FILE = "generation_config.json"
_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size")
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(("do_sample", "num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (0,)),
    **dict.fromkeys(("penalty_alpha", "token_healing", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(
        ("sequence_bias", "force_words_ids", "constraints", "dola_layers", "watermarking_config"), ([], {})
    ),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "top_h"), ()),
    "min_length": (0, 1),
}
"""Options that do not become a request's defaults, each with the values at which it does nothing."""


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


def sampling_defaults(checkpoint: Checkpoint, vocab_size: int, eos: Collection[int]) -> dict[str, Any]:
    """A value that no request could use is left out, since the model is fine without it."""
    given = checkpoint.settings(_FILE)
    defaults: dict[str, Any] = {}
    for option, value in given.items():
        try:
            for field, default in _as_params(option, value, eos) if value is not None else ():
                for _, tokens in SamplingParams(**{field: default}).token_lists():
                    check_tokens(tokens, vocab_size, field)
                # A bool becomes the number that it stands for.
                defaults[field] = defaults.get(field, []) + default if isinstance(default, list) else default + 0
        except (RequestError, TypeError) as error:
            logger.warning("%s in %s is ignored: %s", option, checkpoint.path / _FILE, error)
    return defaults


def _as_params(option: str, value: Any, eos: Collection[int]) -> Iterator[tuple[str, Any]]:
    if option in _SAME_NAMES:
        yield option, value
    elif option == "max_new_tokens":
        yield "max_tokens", value
    elif option in ("eta_cutoff", "epsilon_cutoff"):
        yield option, value * 1e4
    elif option == "stop_strings":
        yield "stop", [value] if isinstance(value, str) else list(value)
    elif option == "bad_words_ids":
        yield "banned_sequences", [list(word) for word in value if len(word) != 1 or word[0] not in eos]
    elif option == "begin_suppress_tokens" and value:
        yield "token_ban_ranges", [(list(value), 0, 1)]
    elif option == "min_new_tokens" and value:
        # As min_tokens, it would be an error in a request that has a lower max_tokens.
        yield "token_ban_ranges", [(sorted(eos), 0, value)]


def unsupported_options(checkpoint: Checkpoint) -> list[str]:
    given = checkpoint.settings(_FILE)
    return [option for option, neutral in _UNSUPPORTED.items() if given.get(option) not in (None, *neutral)]


def suppressed_tokens(checkpoint: Checkpoint) -> set[int]:
    tokens = checkpoint.settings(_FILE).get("suppress_tokens") or []
    if not isinstance(tokens, list) or not all(isinstance(token, int) for token in tokens):
        raise ModelError("BadConfig", f"suppress_tokens in {checkpoint.path / _FILE} must be a list of token ids.")
    return set(tokens)


def bad_words(checkpoint: Checkpoint, vocab_size: int) -> list[list[int]] | None:
    def is_word(word: object) -> bool:
        return isinstance(word, list) and bool(word) and all(type(t) is int and 0 <= t < vocab_size for t in word)

    words = checkpoint.config().get("bad_words_ids")
    return list(filter(is_word, words)) if isinstance(words, list) else None
