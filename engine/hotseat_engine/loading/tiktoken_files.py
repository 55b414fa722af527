"""Makes a `tokenizers` pipeline of a vocabulary that was trained for tiktoken: Mistral's Tekken, and Kimi's."""

import base64
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from hotseat_engine.tokenization.tokenizer import BYTE_OF

TEKKEN_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"

# Up to version 7, a tekken.json need not list its special tokens, which are then these.
_EARLY_TEKKEN_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_LAST_EARLY_VERSION = 7

# A tiktoken.model has only the ranks. How Kimi splits a text, and how many ids it reserves, is in its Python code.
_UPPER, _LOWER = (rf"[{letters}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for letters in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}%s{_LOWER}%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERN = "|".join(
    [
        *(r"\p{Han}+", _WORD % ("*", "+"), _WORD % ("+", "*"), r"\p{N}{1,3}"),
        *(r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)
_KIMI_RESERVED = 256


def read_tekken(file: Path) -> Tokenizer:
    fields = json.loads(file.read_bytes())
    config = fields["config"]
    if (listed := fields.get("special_tokens")) is not None:
        names = {token["rank"]: token["token_str"] for token in listed}
    elif int(config["version"].removeprefix("v")) <= _LAST_EARLY_VERSION:
        names = dict(enumerate(_EARLY_TEKKEN_TOKENS))
    else:
        raise ValueError(f"version {config['version']} must list its special_tokens")
    # The special tokens come first, and the file has more ordinary tokens than the model uses.
    special = [names.get(at, f"<SPECIAL_{at}>") for at in range(config["default_num_special_tokens"])]
    used = fields["vocab"][: config["default_vocab_size"] - len(special)]
    ids = {base64.b64decode(token["token_bytes"]): len(special) + token["rank"] for token in used}
    tokenizer = _byte_pair_tokenizer(ids, config["pattern"], special)
    tokenizer.add_special_tokens(special)
    bos = TEKKEN_SPECIAL_TOKENS["bos_token"]
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, special.index(bos))])
    return tokenizer


def read_kimi(file: Path, declared: Mapping[int, AddedToken]) -> Tokenizer:
    """`declared` names some of the reserved ids, which follow the ordinary tokens."""
    ids = {}
    for line in filter(bytes.strip, file.read_bytes().splitlines()):
        token, rank = line.split()
        ids[base64.b64decode(token, validate=True)] = int(rank)
    tokenizer = _byte_pair_tokenizer(ids, _KIMI_PATTERN, ())
    reserved = range(len(ids), len(ids) + _KIMI_RESERVED)
    tokenizer.add_tokens([declared.get(at) or AddedToken(f"<|reserved_token_{at}|>", special=True) for at in reserved])
    return tokenizer


def _byte_pair_tokenizer(ids: Mapping[bytes, int], pattern: str, first_tokens: Sequence[str]) -> Tokenizer:
    if list(ids.values()) != list(range(len(first_tokens), len(first_tokens) + len(ids))):
        raise ValueError("its tokens are not ranked 0, 1, 2 and so on")
    if not all(bytes([byte]) in ids for byte in range(256)):
        raise ValueError("it lacks a token for some byte")
    letters = {byte: letter for letter, byte in BYTE_OF.items()}
    vocab = {token.decode("latin-1").translate(letters): at for token, at in ids.items()}
    # tiktoken joins whichever neighbours make the token of the lowest rank, so every split of a token is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in vocab
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    vocab |= {token: at for at, token in enumerate(first_tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
