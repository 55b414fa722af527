"""A byte-level BPE tokenizer of the size that today's models have, and a tiny model for it."""

import json
import random
import string
from pathlib import Path

from tests.support.models import EOS, write_tiny

VOCAB_SIZE = 150_000
_MAX_TOKEN_LENGTH = 12


def write_with_large_tokenizer(folder: Path, vocab_size=VOCAB_SIZE, **options):
    """As in a trained tokenizer, each token after the bytes is a merge of two earlier ones, and short ones abound."""
    write_tiny(folder, vocab_size=vocab_size, tie_word_embeddings=True, **options)
    definition = json.loads((folder / "tokenizer.json").read_text())
    vocab, merges, rng = definition["model"]["vocab"], definition["model"]["merges"], random.Random(0)
    vocab["<eos>"] = EOS
    del definition["added_tokens"][1:]
    pieces = [*string.ascii_letters, "Ġ"]
    while len(vocab) < vocab_size:
        left, right = (pieces[int(len(pieces) * rng.random() ** 5)] for _ in range(2))
        if len(token := left + right) <= _MAX_TOKEN_LENGTH and token not in vocab:
            vocab[token] = len(vocab)
            merges.append([left, right])
            pieces.append(token)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder
