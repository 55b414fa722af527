"""A request to generate, in any API. A subclass says how its prompts are made."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from pydantic import Field, PrivateAttr

from hotseat_engine.adapters.info import AdapterInfo
from hotseat_engine.api.errors import RequestError
from hotseat_engine.api.params import MAX_LOGPROBS, SamplingParams
from hotseat_server.generation.fields import SamplingFields
from hotseat_server.generation.guides import Guide, GuideFields
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.body import Items, aliased
from hotseat_server.http.errors import ApiError, unknown_model

MAX_CHOICES = 128
MAX_SEQUENCES = 1024
# The token ids and characters that one request sends to the engine, over all its sequences.
_MAX_VOLUME = 4 << 20
# Each takes a few hundred bytes until the answer is sent.
_MAX_LOGPROBS = 2 << 20
_LONG_ANSWER = 32_768
_FIELD_OF: Mapping[str, str] = {"banned_tokens": "custom_token_bans"}


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    params: SamplingParams
    room: int
    """The most tokens that the context leaves for an answer."""


class Ask(SamplingFields, GuideFields):
    model: str | None = None
    lora_path: str | Items[str | None] | None = None
    """The name of a loaded adapter, or one for each prompt. It counts unless `model` names an adapter."""
    max_tokens: int | None = aliased("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int = Field(0, ge=0, le=MAX_CHOICES)
    use_beam_search: bool = False
    length_penalty: float = Field(1, ge=-10, le=10)
    stream: bool = False

    _preferred_adapter: str = PrivateAttr("")
    _adapters: list[str | None] = PrivateAttr([])

    @abstractmethod
    def tokenize(self, served: LoadedModel, max_tokens: int | None) -> list[list[int]]:
        """`max_tokens` is set if the request fixes the length of the answer."""

    def own_params(self, served: LoadedModel) -> dict[str, Any]:
        """Arguments for SamplingParams that only this API has."""
        return {}

    def default_max_tokens(self) -> int | None:
        return None

    def count_prompts(self) -> int:
        return 1

    def count_sequences(self) -> int:
        if (count := self.count_prompts() * self.width) > MAX_SEQUENCES:
            raise ApiError(400, f"A request may have {MAX_SEQUENCES} sequences, and this one has {count}.", "n")
        return count

    @property
    def width(self) -> int:
        """Sequences for each prompt."""
        return max(self.n, self.best_of)

    def prefer_adapter(self, name: str) -> None:
        """For a request that names none, if its model has this one."""
        self._preferred_adapter = name

    def choose_adapters(self, served: LoadedModel) -> set[str]:
        """Settles which adapter each prompt gets, and returns their names. It comes before `prompts`."""
        count, given = self.count_prompts(), served.adapter_for(self.model) or self.lora_path
        if not given and self._preferred_adapter in served.adapters:
            given = self._preferred_adapter
        self._adapters = (given or [None] * count) if isinstance(given, list) else [given] * count
        if len(self._adapters) != count:
            raise ApiError(400, f"lora_path has {len(self._adapters)} entries, for {count} prompts.", "lora_path")
        names = set(filter(None, self._adapters))
        if unknown := names - served.adapters.keys():
            raise unknown_model(min(unknown), served.adapters, "lora_path")
        return names

    def context(self, served: LoadedModel, prompt: int = 0) -> int:
        """The most tokens for this prompt and its answer, which is less after a soft prompt."""
        adapter = self._adapter(served, prompt)
        return served.engine.prepared.plan.max_model_len - (adapter.soft_tokens if adapter else 0)

    def guide(self) -> Guide | None:
        guides = self.guides()
        if len(guides) > 1:
            raise ApiError(400, f"{guides[0].param} and {guides[1].param} cannot be used together.", guides[1].param)
        return guides[0] if guides else None

    def prompts(self, served: LoadedModel, grammar: str | None) -> list[Prompt]:
        """All checked, so that the engine can run them. This is the slow part of a request, and belongs on a thread."""
        prepared, defaults = served.engine.prepared, served.sampling_defaults()
        # Only a default gives way to a long prompt.
        usual = int(defaults.pop("max_tokens", 0)) or self.default_max_tokens()
        try:
            fields = self.sampling(defaults) | self.bans(served) | self.own_params(served)
            fields["grammar"] = grammar
            max_tokens = fields.pop("max_tokens", self.max_tokens)
            params = SamplingParams(**fields, max_tokens=max_tokens)
            self._check_choices(params)
            tokenized = self.tokenize(served, max_tokens)
            self._check_volume(tokenized, params)
            prompts = []
            for index, tokens in enumerate(tokenized):
                room = max(self.context(served, index) - len(tokens), 1)
                if max_tokens is None and usual:
                    params = SamplingParams(**fields, max_tokens=min(max(usual, params.min_tokens), room))
                adapter = self._adapter(served, index)
                prepared.check(tokens, params, adapter.soft_tokens if adapter else 0)
                prompts.append(Prompt(tokens, replace(params, adapter=adapter.key) if adapter else params, room))
            self._check_logprobs(tokenized, params, min(prepared.plan.max_model_len, _LONG_ANSWER))
        except RequestError as error:
            raise self.renamed(error) from None
        return prompts

    def renamed(self, error: RequestError) -> ApiError:
        """The engine's error, about the field as the client spelled it."""
        if not error.param:
            return ApiError(400, str(error), None, error.code)
        name = self.spelled(_FIELD_OF.get(error.param, error.param))
        if error.param == "grammar" and (guide := self.guide()):
            name = guide.param
        is_prose = error.param in ("prompt", "grammar")
        return ApiError(400, str(error) if is_prose else str(error).replace(error.param, name, 1), name, error.code)

    def _adapter(self, served: LoadedModel, prompt: int) -> AdapterInfo | None:
        name = self._adapters[prompt] if self._adapters else None
        return served.adapters[name].info if name else None

    def _check_choices(self, params: SamplingParams) -> None:
        if 0 < self.best_of < self.n:
            raise ApiError(400, f"best_of must be at least n, which is {self.n}.", "best_of")
        if not self.use_beam_search:
            return
        if 2 * self.width > MAX_LOGPROBS:
            raise ApiError(400, f"With use_beam_search, n and best_of may be {MAX_LOGPROBS // 2} at most.", "n")
        bans = (params.banned_tokens, params.banned_strings, params.token_ban_ranges)
        if params.grammar or params.logit_bias or any(bans):
            problem = "use_beam_search cannot be used with structured output, logit_bias or bans."
            raise ApiError(400, problem, "use_beam_search")

    def _check_volume(self, prompts: list[list[int]], params: SamplingParams) -> None:
        count = self.count_sequences()
        texts = (*params.stop, *params.banned_strings, *params.dry_sequence_breakers, params.grammar or "")
        each = sum(map(len, texts)) + sum(len(tokens) for _, tokens in params.token_lists())
        if count * each + self.width * sum(map(len, prompts)) > _MAX_VOLUME:
            problem = f"Its {count} sequences have over {_MAX_VOLUME} tokens and characters of prompts and rules"
            raise ApiError(400, f"The request is too large. {problem}.", "n")

    def _check_logprobs(self, prompts: list[list[int]], params: SamplingParams, usual_tokens: int) -> None:
        count = 0 if params.prompt_logprobs is None else sum(map(len, prompts)) * (params.prompt_logprobs + 1)
        if params.logprobs is not None:
            answer = usual_tokens if params.max_tokens is None else params.max_tokens
            count += len(prompts) * answer * (params.logprobs + 1)
        if self.width * count > _MAX_LOGPROBS:
            problem = f"The request may come to over {_MAX_LOGPROBS} logprobs. Ask for fewer, or lower n or max_tokens."
            raise ApiError(400, problem, "logprobs")


def keep_end(tokens: list[int], count: int, start: list[int]) -> list[int]:
    """The last `count` tokens. If they began with `start`, such as BOS, they still do."""
    head = start[: max(count - 1, 0)] if tokens[: len(start)] == start else []
    return tokens if len(tokens) <= count else head + tokens[len(tokens) - count + len(head) :]
