"""Gets generated bodies as far as the engine. Among a hundred random fields, one is nearly always refused."""

import random

import schemathesis

# The least that makes a good and short request.
BASES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 4},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4},
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 4},
    "/api/v1/generate": {"prompt": "Hello", "max_length": 4},
    "/api/extra/generate/stream": {"prompt": "Hello", "max_length": 4},
    # These name the models of examples/rag.yaml.
    "/v1/embeddings": {"model": "embed", "input": "Hello"},
    **{f"{version}/rerank": {"model": "rerank", "query": "a", "documents": ["b"]} for version in ("", "/v1", "/v2")},
    **{f"{version}/score": {"model": "rerank", "queries": "a", "documents": "b"} for version in ("", "/v1")},
}


@schemathesis.hook
def before_call(context, case, kwargs):
    """Most bodies become a good request with a few of their fields on top. The rest go as they were made."""
    if case.path not in BASES or not isinstance(case.body, dict):
        return
    # Seeded by the body, so that a failure can be replayed and shrunk.
    rng = random.Random(ascii(case.body))
    if rng.random() < 0.8:
        fields = rng.sample(list(case.body.items()), min(len(case.body), rng.randint(1, 6)))
        # The required fields are in every body, and would otherwise spoil most of them.
        case.body = BASES[case.path] | dict(fields) if rng.random() < 0.4 else dict(fields) | BASES[case.path]
