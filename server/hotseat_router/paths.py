"""What a request's path means to the router. A path that is not named here is passed to any pod."""

from hotseat_spec.paths import KEYLESS_PATHS, KOBOLD_KEYLESS_PATHS, PAGE_PREFIX, kobold_paths

KOBOLD_GENERATE = (*kobold_paths("generate"), "/api/extra/generate/stream")
KOBOLD_CHECK, KOBOLD_ABORT, KOBOLD_PERF = "/api/extra/generate/check", "/api/extra/abort", "/api/extra/perf"
KOBOLD_SOFT_PROMPT = kobold_paths("config/soft_prompt")
RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score")

MODEL_PATHS = frozenset(
    (
        *(f"/v1/{name}" for name in ("chat/completions", "completions", "embeddings")),
        *(f"{prefix}/{name}" for prefix in ("", "/v1") for name in ("tokenize", "detokenize")),
        *(*RERANK_PATHS, "/api/extra/tokencount", "/api/extra/detokenize", *KOBOLD_GENERATE),
    )
)
"""A POST to one of these needs a model, even if it names none. A POST to another path needs the model that it names."""
ADMIN_PREFIXES = ("/v1/model/", "/v1/lora/", "/v1/soft_prompt/")

_KEYLESS = frozenset((*KEYLESS_PATHS, *KOBOLD_KEYLESS_PATHS))
_KNOWN = _KEYLESS.union(MODEL_PATHS, KOBOLD_SOFT_PROMPT, (KOBOLD_CHECK, KOBOLD_ABORT, KOBOLD_PERF, "/v1/models"))


def without_root(path: str, root_path: str | None) -> str:
    """Some proxies strip the root path and some do not. The root may itself be the start of a route, as /api is."""
    root = (root_path or "").rstrip("/")
    return path.removeprefix(root) or "/" if path not in _KNOWN and f"{path}/".startswith(f"{root}/") else path


def is_keyless(path: str) -> bool:
    return path in _KEYLESS or path.startswith(PAGE_PREFIX)


def is_admin(path: str) -> bool:
    return path.startswith(ADMIN_PREFIXES) or path.endswith("_lora_adapter")
