"""The fields that say how to sample, under all the names and in all the forms that clients use."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from hotseat_engine.api.params import SAMPLER_ORDER, SamplingParams
from hotseat_server.http.body import Body, Items, T, aliased
from hotseat_server.http.errors import ApiError

# Each API numbers its samplers in its own way. A sampler's number is its index here.
_KOBOLD_IDS = ("top_k", "top_a", "top_p min_p", "tfs", "typical_p", "temperature quadratic top_nsigma", "penalties")
_APHRODITE_IDS = (
    *("top_k top_p", "top_a", "min_p", "tfs", "typical_p", "temperature", "penalties", "dry", "no_repeat_ngram"),
    *("top_nsigma", "eta_cutoff", "epsilon_cutoff", "quadratic", "xtc"),
)
_NAMES: Mapping[str, str] = {"top_p_top_k": "top_k top_p"} | {name: name for name in SAMPLER_ORDER}


def _listed(value: Any) -> Any:
    """A list may come as JSON in a string, or with commas between its items."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(json.dumps(json.loads(value), ensure_ascii=False).encode())
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, list) else [item for item in value.split(",") if item]


Listed = Annotated[Items[T], BeforeValidator(_listed)]
Strings = Annotated[
    Items[str],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=str | list[str]),
]


class SamplingFields(Body):
    """A field that is None takes its default from the server, the model or SamplingParams, in that order."""

    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = aliased("seed", "sampler_seed")
    stop: Strings = aliased("stop", "stop_sequence", "stopping_strings", default=[])
    stop_token_ids: Items[int] | None = None
    include_stop_str_in_output: bool = False
    trim_stop: bool = True
    ignore_eos: bool | None = aliased("ignore_eos", "bypass_eos")
    skip_special_tokens: bool = True
    render_special: bool = False
    priority: int | None = None
    cache_salt: str = Field("", max_length=1024)
    extra_key: str = Field("", max_length=1024)

    logit_bias: dict[int, float] = {}
    custom_token_bans: Listed[int] = []
    token_ban_ranges: Items[tuple[Items[int], int, int]] | None = None
    banned_strings: Strings = aliased("banned_strings", "banned_tokens", "banned_phrases", default=[])
    ban_eos_token: bool | None = None
    use_default_badwordsids: bool = False

    sampler_priority: Items[int | str] = Field([], max_length=64)
    sampler_order: Items[int | str] = Field([], max_length=64)
    temperature_last: bool = False
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_range: int | None = aliased("dry_range", "dry_penalty_last_n")
    dry_sequence_breakers: Listed[str] | None = None
    repetition_penalty: float | None = aliased("repetition_penalty", "rep_pen", "repeat_penalty")
    repetition_range: int | None = aliased("rep_pen_range")
    repetition_slope: float | None = aliased("rep_pen_slope")
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    dynatemp_min: float | None = None
    dynatemp_max: float | None = None
    dynatemp_exponent: float | None = None
    dynamic_temperature: bool = False
    dynatemp_low: float = 0
    dynatemp_high: float = 0
    dynatemp_range: float = Field(0, ge=-100, le=100)
    nsigma: float | None = aliased("nsigma", "top_n_sigma")
    top_a: float | None = None
    min_p: float | None = None
    tfs: float | None = None
    eta_cutoff: float | None = None
    epsilon_cutoff: float | None = None
    typical_p: float | None = aliased("typical_p", "typical")
    smoothing_factor: float | None = None
    smoothing_curve: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    skew: float | None = None
    mirostat_mode: int | None = aliased("mirostat_mode", "mirostat")
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None

    @field_validator("logit_bias", mode="plain", json_schema_input_type=dict[str, float])
    @classmethod
    def _clamped(cls, value: Any) -> dict[int, float]:
        try:
            return {int(token): min(max(float(bias), -100.0), 100.0) for token, bias in dict(value).items()}
        except (ValueError, TypeError, OverflowError):
            raise ValueError("must be an object of token ids and numbers") from None

    def sampling(self) -> dict[str, Any]:
        """The value of `GenerationRequest.sampling`."""
        arguments = {name: value for name in _PASSED_ON if (value := getattr(self, name)) is not None}
        has_low_or_high = self.dynamic_temperature and (self.dynatemp_low or self.dynatemp_high)
        if has_low_or_high and not (self.dynatemp_min or self.dynatemp_max):
            arguments |= {"dynatemp_min": self.dynatemp_low, "dynatemp_max": self.dynatemp_high}
        if self.dry_sequence_breakers:
            arguments["dry_sequence_breakers"] = list(filter(None, self.dry_sequence_breakers))
        # Front ends have sliders that go below these ranges, and KoboldCpp clamps such values too.
        for name, minimum in (("dry_range", 0), ("repetition_range", 1), ("nsigma", 0)):
            if name in arguments:
                arguments[name] = max(arguments[name], minimum)
        return arguments | {
            "seed": None if self.seed == -1 else self.seed,
            "stop": list(filter(None, self.stop)),
            "banned_strings": list(filter(None, self.banned_strings)),
            "banned_tokens": self.custom_token_bans,
            "include_stop_str_in_output": self.include_stop_str_in_output or not self.trim_stop,
            "skip_special_tokens": self.skip_special_tokens and not self.render_special,
            # JSON keeps two different pairs from giving the same salt.
            "cache_salt": json.dumps([self.cache_salt, self.extra_key]) if self.cache_salt or self.extra_key else "",
            "sampler_order": self._order(),
        }

    def _order(self) -> list[str]:
        field, order = ("sampler_priority", self.sampler_priority)
        if not order:
            field, order = "sampler_order", self.sampler_order
        if not order:
            last = [*(name for name in SAMPLER_ORDER if name != "temperature"), "temperature"]
            return last if self.temperature_last else []
        is_kobold = field == "sampler_order" and all(each in range(len(_KOBOLD_IDS)) for each in order)
        known: dict[int | str, str] = {**dict(enumerate(_KOBOLD_IDS if is_kobold else _APHRODITE_IDS))}
        known.update(_NAMES)
        names = ["dry", "no_repeat_ngram"] if is_kobold else []
        for each in order:
            if (found := known.get(each.lower() if isinstance(each, str) else each)) is None:
                raise ApiError(400, f"{field} has {each!r:.40}, which is no sampler. Use {', '.join(_NAMES)}.", field)
            names += found.split()
        return list(dict.fromkeys(names))


# These fields have the same name and meaning in SamplingParams.
_PASSED_ON = tuple(SamplingFields.model_fields.keys() & SamplingParams.__struct_fields__)
