"""A model that has been fetched, checked and sized, and that only remains to be loaded."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError, RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import check_length, check_tokens
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.plan import Plan, make_room_for_adapters
from hotseat_engine.spec.stamps import Stamp, check_unchanged
from hotseat_engine.tokenization.tokenizer import TokenizerData
from hotseat_spec.settings import ServerSettings

logger = logging.getLogger(__name__)

OnProgress = Callable[[str, int, int], None]
"""Called, from any thread, with the step (such as Downloading or Loading), its bytes so far and its bytes in all."""


def no_progress(step: str, done: int, total: int) -> None:
    """For callers that show none."""


class Prepared(Struct, frozen=True, kw_only=True):
    folder: str
    commit: str | None
    """Set for a model that was downloaded."""
    file_stamps: dict[str, Stamp | None]
    """Each file that was read to prepare the model, or that loading reads, as it was before the first was read."""
    weight_files: list[str]
    engine_files: list[str]
    """The files that loading reads."""
    config: ModelConfig
    tokenizer: TokenizerData
    eos_tokens: frozenset[int]
    plan: Plan
    sampling_defaults: dict[str, Any]
    """From generation_config.json, by the names of SamplingParams."""
    bad_words: list[list[int]] | None
    """bad_words_ids of config.json."""
    unsupported_defaults: list[str] = []
    """The options of generation_config.json that change the output, and that `sampling_defaults` leaves out."""
    never_sampled: list[tuple[int, int]] = []
    """The start and the stop of each run of rows in the head that have no token, or that the model suppresses."""
    vector_space: str | None = None
    """Set for an embedding model that a server is to load. See `vectors.vector_space`."""

    def check(self, prompt: Sequence[int], params: SamplingParams, soft_tokens: int = 0) -> None:
        """Raises RequestError unless this model can run the request, after a soft prompt of so many tokens."""
        context = self.plan.max_model_len - soft_tokens
        if self.config.pooling is None or not prompt:
            check_length(prompt, params.max_tokens, context)
        elif len(prompt) > context:
            # A huge text has been tokenized only in part.
            count = f"over {2 * context}" if len(prompt) > 2 * context else len(prompt)
            problem = f"This model takes {context} tokens, but the text has {count}."
            raise RequestError(problem, "prompt", "context_length_exceeded")
        for field, tokens in (("prompt", prompt), *params.token_lists()):
            check_tokens(tokens, self.config.vocab_size, field)

    def ignored_defaults(self, settings: ServerSettings) -> str | None:
        """A warning, if requests do not get all the defaults that generation_config.json asks for."""
        if not self.unsupported_defaults or self.config.pooling or settings.generation_config == "none":
            return None
        problem = f"generation_config.json sets {' and '.join(self.unsupported_defaults)}, which requests do not get."
        return f"{problem} server.samplingDefaults sets other defaults."

    def with_room_for_adapters(self, num_bytes: int) -> Self:
        """`num_bytes` is their size on one rank. Raises ModelError if they do not fit."""
        plan = make_room_for_adapters(self.plan, num_bytes)
        if plan.max_model_len < self.plan.max_model_len:
            logger.warning("The adapters shorten the context to %d tokens.", plan.max_model_len)
        return replace(self, plan=plan)

    def for_reloading(self) -> Self:
        """A model that has loaded can come back even if, say, its template's file has been edited since."""
        return replace(self, file_stamps={path: self.file_stamps[path] for path in self.engine_files})

    def files_intact(self) -> bool:
        """Whether the same model can be loaded again. It may read the files."""
        try:
            check_unchanged(self.for_reloading().file_stamps)
        except ModelError:
            return False
        return True
