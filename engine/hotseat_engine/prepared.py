"""A model that has been fetched, checked and sized, and that only remains to be loaded."""

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from hotseat_engine.models.config import DecoderConfig
from hotseat_engine.params import SamplingParams
from hotseat_engine.plan import Plan
from hotseat_engine.request import check_length, check_tokens
from hotseat_engine.tokenizer import TokenizerData

OnProgress = Callable[[str, int, int], None]
"""Called, from any thread, with the step (Downloading or Loading), its bytes so far and its bytes in all."""


def no_progress(step: str, done: int, total: int) -> None:
    """For callers that show none."""


def stamp(file: Path) -> tuple[int, int]:
    """Changes when the file is written. Retrained weights have the size of the old ones."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns


class Prepared(Struct, frozen=True, kw_only=True):
    folder: str
    commit: str | None
    """Set for a model that was downloaded."""
    file_stamps: dict[str, tuple[int, int]]
    """The files that loading reads."""
    config: DecoderConfig
    tokenizer: TokenizerData
    eos_tokens: frozenset[int]
    plan: Plan
    sampling_defaults: dict[str, int | float]
    """From generation_config.json, by the names of SamplingParams."""
    bad_words: list[list[int]] | None
    """bad_words_ids of config.json."""

    def check(self, prompt: Sequence[int], params: SamplingParams) -> None:
        """Raises RequestError unless this model can run the request."""
        check_length(prompt, params.max_tokens, self.plan.max_model_len)
        for field, tokens in (("prompt", prompt), *params.token_lists()):
            check_tokens(tokens, self.config.vocab_size, field)

    def files_intact(self) -> bool:
        try:
            return all(stamp(Path(path)) == then for path, then in self.file_stamps.items())
        except OSError:
            return False
