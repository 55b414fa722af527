"""Makes a request's spans once it is over, from its record. They have no text of a prompt, an answer or a key."""

from collections import defaultdict
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Receive, Scope, Send

from hotseat_engine.api.params import SamplingParams
from hotseat_server.http.record import HUNG_UP, RequestRecord
from hotseat_spec.paths import OPERATIONS
from hotseat_tracing.switch import Tracing

if TYPE_CHECKING:
    from hotseat_tracing.tracer import Tracer

# Facts are taken by name, since the log's may include the prompt.
_FACTS = {
    "model": "gen_ai.response.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    **{name: f"hotseat.{name}" for name in ("entry", "revision", "adapter", "rerun")},
}
_PARAMETERS = ("max_tokens", "temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
# The conventions have no names for these. All but the first are vLLM's.
_LATENCIES = {
    "held": "hotseat.latency.time_held",
    "queue": "gen_ai.latency.time_in_queue",
    "prefill": "gen_ai.latency.time_in_model_prefill",
    "decode": "gen_ai.latency.time_in_model_decode",
}
# A request that finds its model loaded still passes the gate, which is not worth a span.
_MIN_HELD_SECONDS = 0.001


def note_generation(record: RequestRecord, params: SamplingParams, num_choices: int, reasoning_tokens: int) -> None:
    record.attributes |= {f"gen_ai.request.{name}": getattr(params, name) for name in _PARAMETERS}
    record.attributes["gen_ai.request.choice.count"] = num_choices if num_choices > 1 else None
    record.attributes["gen_ai.usage.reasoning.output_tokens"] = reasoning_tokens or None


def with_traces(api: ASGIApp, tracing: Tracing) -> ASGIApp:
    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await api(scope, receive, send)
        finally:
            if tracing.tracer and scope["method"] != "OPTIONS" and not (record := RequestRecord.of(scope)).is_routine:
                _trace(tracing.tracer, scope["method"], record)

    return call


def _trace(tracer: "Tracer", method: str, record: RequestRecord) -> None:
    operation = OPERATIONS.get(record.path) if method == "POST" else None
    name = f"{operation} {record.facts.get('model', '')}" if operation else f"{method} {record.route or ''}"
    span = tracer.start(name.strip(), method, record.path, record.headers, record.arrived)
    for phase, start, end in record.phases:
        if phase != "held" or end - start >= _MIN_HELD_SECONDS:
            span.child(phase, start).end(at=end)
    attributes: dict[str, object] = {
        "http.route": record.route,
        "http.response.status_code": record.sent_status,
        "hotseat.request.id": record.id,
    }
    span.end(attributes | _gen_ai(operation, record) if operation else attributes, _error(record))


def _gen_ai(operation: str, record: RequestRecord) -> dict[str, object]:
    found = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "hotseat"} | record.attributes
    found |= {name: record.facts.get(fact) for fact, name in _FACTS.items()}
    if reasons := record.facts.get("finish_reason"):
        found["gen_ai.response.finish_reasons"] = str(reasons).split(",")
    seconds: defaultdict[str, float] = defaultdict(float)
    for phase, start, end in record.phases:
        seconds[phase] += end - start
        if phase == "decode":
            found["gen_ai.latency.time_to_first_token"] = start - record.arrived
    return found | {name: seconds[phase] for phase, name in _LATENCIES.items() if phase in seconds}


def _error(record: RequestRecord) -> str | None:
    if record.outcome == HUNG_UP:
        return "aborted"
    return record.error_code or str(record.outcome) if record.outcome >= 400 else None
