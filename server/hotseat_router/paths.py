"""What a request's path means to the router. A path that is not named here is passed to any pod."""

from hotseat_spec.paths import KEYLESS_PATHS, KOBOLD_KEYLESS_PATHS, OPERATIONS, PAGE_PREFIX, kobold_paths

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
KOBOLD_CHECK, KOBOLD_ABORT, KOBOLD_PERF = "/api/extra/generate/check", "/api/extra/abort", "/api/extra/perf"
KOBOLD_LOGPROBS = "/api/extra/last_logprobs"
KOBOLD_JOB = (KOBOLD_CHECK, KOBOLD_ABORT, KOBOLD_LOGPROBS)
KOBOLD_SOFT_PROMPT = kobold_paths("config/soft_prompt")

TOKENIZER_PATHS = (
    *(f"{prefix}/{name}" for prefix in ("", "/v1") for name in ("tokenize", "detokenize")),
    *("/api/extra/tokencount", "/api/extra/detokenize", f"{MESSAGES}/count_tokens"),
)
"""A server answers these for a parked model without waking it."""
MODEL_PATHS = frozenset((*OPERATIONS, *TOKENIZER_PATHS))
"""A POST to one of these needs a model, even if it names none. A POST to another path needs the model that it names."""
ADMIN_PREFIXES = ("/v1/model/", "/v1/lora/", "/v1/soft_prompt/")

_KEYLESS = frozenset((*KEYLESS_PATHS, *KOBOLD_KEYLESS_PATHS))
_KNOWN = _KEYLESS.union(MODEL_PATHS, KOBOLD_SOFT_PROMPT, KOBOLD_JOB, (KOBOLD_PERF, "/v1/models"))


def without_root(path: str, root_path: str | None) -> str:
    """Some proxies strip the root path and some do not. The root may itself be the start of a route, as /api is."""
    root = (root_path or "").rstrip("/")
    return path.removeprefix(root) or "/" if path not in _KNOWN and f"{path}/".startswith(f"{root}/") else path


def is_keyless(path: str) -> bool:
    return path in _KEYLESS or path.startswith(PAGE_PREFIX)


def is_routine(path: str) -> bool:
    """Probes, polls and the page's files, which are not traced."""
    return path in ("/health", "/ready", "/status", "/metrics", KOBOLD_CHECK) or path.startswith(PAGE_PREFIX)


def is_admin(path: str) -> bool:
    return path.startswith(ADMIN_PREFIXES) or path.endswith("_lora_adapter")
