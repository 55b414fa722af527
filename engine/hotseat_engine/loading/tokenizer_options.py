"""Applies what tokenizer_config.json and the files beside it add to a tokenizer's pipeline."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, processors

from hotseat_engine.loading.formats.base import Fields
from hotseat_engine.loading.formats.checkpoint import Checkpoint
from hotseat_engine.spec.config import unsupported

logger = logging.getLogger(__name__)

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def read_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = checkpoint.settings("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        # Older releases of transformers kept these in files of their own.
        added = checkpoint.settings("added_tokens.json")
        settings |= checkpoint.settings("special_tokens_map.json")
        settings["added_tokens_decoder"] = {at: {"content": token} for token, at in added.items()}
    return settings


def declared_tokens(settings: Fields) -> dict[int, AddedToken]:
    return {
        int(at): AddedToken(token["content"], **{flag: token[flag] for flag in _TOKEN_FLAGS if flag in token})
        for at, token in settings["added_tokens_decoder"].items()
    }


def named_tokens(settings: Fields) -> dict[str, str]:
    """What a template calls bos_token, image_token and so on."""
    extra = settings.get("extra_special_tokens")
    fields = {**settings, **(extra if isinstance(extra, dict) else {})}
    return {name: text for name, token in fields.items() if name.endswith("_token") and (text := _text(token))}


def add_tokens(backend: Tokenizer, settings: Fields, named: Mapping[str, str], templates: Iterable[str]) -> None:
    """Adds the declared tokens that the pipeline lacks, and marks the special ones. No id of the pipeline changes."""
    for at, token in sorted(declared_tokens(settings).items()):
        found = backend.token_to_id(token.content)
        if (backend.get_vocab_size() if found is None else found) != at:
            problem = f"{token.content} is declared with the id {at}, which it does not have in the vocabulary"
            if found is None and any(token.content in template for template in templates):
                raise ValueError(problem)
            logger.warning("The tokenizer's token %s. The vocabulary counts.", problem)
        elif found is None:
            backend.add_tokens([token])
    lists = (settings.get("additional_special_tokens"), settings.get("extra_special_tokens"))
    special = {*named.values(), *(_text(token) for each in lists if isinstance(each, list) for token in each)}
    special |= {token.content for token in declared_tokens(settings).values() if token.special}
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for text in sorted(filter(None, special)):
        if backend.token_to_id(text) is not None and not (text in added and added[text].special):
            backend.add_special_tokens([added.get(text, text)])


def apply_options(backend: Tokenizer, settings: Fields, named: Mapping[str, str]) -> None:
    """An option that is not set leaves the pipeline as it is. Raises ModelError for one that cannot be honoured."""
    if settings.get("split_special_tokens"):
        raise unsupported("split_special_tokens in tokenizer_config.json")
    # A tokenizer saved after training may still cut or pad every text, or skip merges at random.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        for option, attribute in _BERT_OPTIONS.items():
            if settings.get(option) is not None:
                setattr(backend.normalizer, attribute, settings[option])
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and settings.get("add_prefix_space") is not None:
        backend.pre_tokenizer.add_prefix_space = settings["add_prefix_space"]
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace) and settings.get("add_prefix_space") is False:
        backend.pre_tokenizer.prepend_scheme = "never"
    for name in ("bos_token", "eos_token"):
        if settings.get(f"add_{name}") is not None and name in named:
            _set_end(backend, named[name], is_start=name == "bos_token", is_wanted=settings[f"add_{name}"])


def _set_end(backend: Tokenizer, token: str, *, is_start: bool, is_wanted: bool) -> None:
    """Has the pipeline put the token at one end of every text, or not. Its other tokens at the ends stay."""
    if not isinstance(is_wanted, bool):
        raise ValueError(f"add_bos_token and add_eos_token must be true or false, not {is_wanted!r}")
    if (own := backend.token_to_id(token)) is None:
        if is_wanted:
            raise ValueError(f"it is to add {token} to every text, but has no such token")
        return
    # Any text will do that is sure to give a token.
    sample = backend.encode(token)
    inner = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    before, after = sample.ids[: inner[0]], sample.ids[inner[-1] + 1 :]
    end = before if is_start else after
    if is_wanted == (own in end):
        return
    if is_wanted:
        end.insert(0 if is_start else len(end), own)
    else:
        end.remove(own)
    backend.post_processor = processors.TemplateProcessing(
        single="before $A after",
        special_tokens=[
            {"id": name, "ids": ids, "tokens": [backend.id_to_token(at) for at in ids]}
            for name, ids in (("before", before), ("after", after))
        ],
    )


def _text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
