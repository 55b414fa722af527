"""What a request may ask of the engine. docs/sampling.md gives each sampler's formula."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from hotseat_engine.api.errors import RequestError

MAX_LOGPROBS = 20
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_BANNED_STRINGS = 4096
GREEDY_BELOW = 1e-5

SAMPLER_ORDER = (
    *("dry", "penalties", "no_repeat_ngram", "temperature", "top_nsigma", "top_k", "top_p", "top_a", "min_p"),
    *("tfs", "eta_cutoff", "epsilon_cutoff", "typical_p", "quadratic", "xtc"),
)

_MAX_INT64 = 2**63 - 1
# This is far past any useful value, and small enough that no chain of samplers overflows.
_LARGE = 1e6
# The minimum and the maximum of each number. A field with integer bounds must be an integer.
_RANGES: Mapping[str, tuple[float, float]] = {
    "max_tokens": (0, _MAX_INT64),
    "min_tokens": (0, _MAX_INT64),
    "temperature": (0.0, _LARGE),
    "top_k": (-_MAX_INT64, _MAX_INT64),
    "top_p": (0.0, 1.0),
    "seed": (-_MAX_INT64 - 1, 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "text_start": (0, _MAX_INT64),
    "priority": (-_MAX_INT64, _MAX_INT64),
    "dry_multiplier": (0.0, _LARGE),
    "dry_base": (0.0, 1000.0),
    "dry_allowed_length": (0, 256),
    "dry_range": (0, _MAX_INT64),
    "repetition_penalty": (1 / _LARGE, _LARGE),
    "repetition_range": (0, _MAX_INT64),
    "repetition_slope": (0.0, 100.0),
    "frequency_penalty": (-100.0, 100.0),
    "presence_penalty": (-100.0, 100.0),
    "no_repeat_ngram_size": (0, 256),
    "dynatemp_min": (0.0, _LARGE),
    "dynatemp_max": (0.0, _LARGE),
    "dynatemp_exponent": (-10.0, 10.0),
    "nsigma": (0.0, _LARGE),
    "top_a": (0.0, _LARGE),
    "min_p": (0.0, 1.0),
    "tfs": (0.0, 1.0),
    "eta_cutoff": (0.0, _LARGE),
    "epsilon_cutoff": (0.0, _LARGE),
    "typical_p": (0.0, 1.0),
    "smoothing_factor": (0.0, _LARGE),
    "smoothing_curve": (-100.0, 100.0),
    "xtc_probability": (0.0, 1.0),
    "xtc_threshold": (0.0, 1.0),
    "skew": (-100.0, 100.0),
    "mirostat_mode": (0, 2),
    "mirostat_tau": (0.0, 100.0),
    "mirostat_eta": (0.0, 100.0),
}
_OPTIONAL = frozenset({"max_tokens", "seed", "logprobs", "prompt_logprobs"})
# For each list of strings, the maximum number of entries and of characters in each.
_STRING_LIMITS: Mapping[str, tuple[int, int]] = {
    "stop": (MAX_STOPS, MAX_STOP_LENGTH),
    "banned_strings": (MAX_BANNED_STRINGS, 256),
    "dry_sequence_breakers": (256, 256),
}
_MAX_ENTRIES: Mapping[str, int] = {"token_ban_ranges": 256, "banned_sequences": 4096}
_MAX_RANGED_BANS = 1 << 18


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to pick tokens, and when to stop."""

    max_tokens: int | None = None
    """None means until the context is full. 0 only reads the prompt, for its logprobs."""
    min_tokens: int = 0
    """Nothing ends the output before it has this many."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 or less keeps every token."""
    top_p: float = 1.0
    """Keeps the fewest tokens that hold this share of the probability that top_k left."""
    seed: int | None = None
    stop: Sequence[str] = ()
    """The text ends before the first of these."""
    thought_closer: str = ""
    """If set, the text starts with a thought that this ends. `stop` counts only after it and its white space."""
    thought_opener: str = ""
    """If set, there is a thought only if the text starts with this."""
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    shown_tokens: Sequence[int] = ()
    """Special tokens that appear in the text even with skip_special_tokens."""
    logprobs: int | None = None
    """Report each token's logprob, and this many of the likeliest tokens: the model's own, before any sampler."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens. Such a prompt takes nothing from the prefix cache."""
    priority: int = 0
    """A request with a lower number is scheduled first, and may preempt one with a higher number."""
    cache_salt: str = ""
    """Only requests with the same salt share blocks in the prefix cache."""
    adapter: str | None = None
    """The key of a loaded LoRA adapter or soft prompt."""
    text_start: int = 0
    """Only for a model that pools: where a reranker's second token type starts, or a text starts after its prompt."""

    grammar: str | None = None
    """What the output must match, from `hotseat_engine.grammars`."""
    logit_bias: Mapping[int, float] = {}
    banned_tokens: Sequence[int] = ()
    token_ban_ranges: Sequence[tuple[Sequence[int], int, int]] = ()
    """Tokens, the first position of the output at which they are banned, and for how many positions."""
    banned_sequences: Sequence[Sequence[int]] = ()
    banned_strings: Sequence[str] = ()
    """These match in any letter case. Output that completes one is taken back and sampled again."""

    sampler_order: Sequence[str] = ()
    """Names from SAMPLER_ORDER. Those left out follow, in that order."""
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_range: int = 0
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    repetition_penalty: float = 1.0
    repetition_range: int = 0
    """If set, the repetition and presence penalties count this many last tokens, of the prompt too."""
    repetition_slope: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    dynatemp_min: float = 0.0
    dynatemp_max: float = 0.0
    dynatemp_exponent: float = 1.0
    nsigma: float = 0.0
    top_a: float = 0.0
    min_p: float = 0.0
    tfs: float = 1.0
    eta_cutoff: float = 0.0
    """In units of 1e-4, as is epsilon_cutoff."""
    epsilon_cutoff: float = 0.0
    typical_p: float = 1.0
    smoothing_factor: float = 0.0
    smoothing_curve: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    skew: float = 0.0
    mirostat_mode: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1

    def __post_init__(self) -> None:
        for field, (low, high) in _RANGES.items():
            value, is_integer = getattr(self, field), isinstance(low, int)
            if value is None and field in _OPTIONAL:
                continue
            if not isinstance(value, int if is_integer else int | float) or not low <= value <= high:
                raise _invalid(field, _describe(low, high))
        for field, (max_count, max_length) in _STRING_LIMITS.items():
            texts = getattr(self, field)
            if (
                isinstance(texts, str)
                or len(texts) > max_count
                or not all(0 < len(text) <= max_length for text in texts)
            ):
                raise _invalid(field, f"a list of at most {max_count} strings, each of 1 to {max_length} characters")
        for field, max_count in _MAX_ENTRIES.items():
            if len(getattr(self, field)) > max_count:
                raise _invalid(field, f"a list of at most {max_count}")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise _invalid("min_tokens", f"at most max_tokens, which is {self.max_tokens}")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise _invalid("logit_bias", "between -100 and 100")
        if not all(
            0 <= start <= _MAX_INT64 and 0 <= length <= _MAX_INT64 for _, start, length in self.token_ban_ranges
        ):
            raise _invalid("token_ban_ranges", "a list of [token ids, start, length], with no negative number")
        if sum(len(tokens) for tokens, _, _ in self.token_ban_ranges) > _MAX_RANGED_BANS:
            raise _invalid("token_ban_ranges", f"of at most {_MAX_RANGED_BANS} token ids in all")
        if not all(self.banned_sequences):
            raise _invalid("banned_sequences", "a list of lists that are not empty")
        if not set(self.sampler_order) <= set(SAMPLER_ORDER) or len(set(self.sampler_order)) < len(self.sampler_order):
            raise _invalid("sampler_order", f"a list of different names among {', '.join(SAMPLER_ORDER)}")

    def token_lists(self) -> Iterator[tuple[str, Collection[int]]]:
        """Every list of token ids, with its field."""
        for field in ("stop_token_ids", "shown_tokens", "logit_bias", "banned_tokens"):
            yield field, getattr(self, field)
        yield from (("token_ban_ranges", tokens) for tokens, _, _ in self.token_ban_ranges)
        yield from (("banned_sequences", tokens) for tokens in self.banned_sequences)


def _invalid(field: str, rule: str) -> RequestError:
    return RequestError(f"{field} must be {rule}.", field)


def _describe(low: float, high: float) -> str:
    if not isinstance(low, int):
        return f"between {low:g} and {high:g}"
    if high < _MAX_INT64:
        return f"a whole number from {low} to {high}"
    return "a 64-bit integer" if low < 0 else f"a whole number from {low}"
