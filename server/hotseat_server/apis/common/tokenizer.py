"""What the routes that tokenize and detokenize have in common."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import Request, Response

from hotseat_engine.api.request import check_tokens
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.generation.rerun import note_entry
from hotseat_server.hosting.host import Host
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.body import Body
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json, Reply

MAX_TEXT_LENGTH = 1 << 20


class TokenizerBody(Body):
    model: str | None = None


def on_tokenizer(
    pipeline: Pipeline,
    request: Request,
    body: TokenizerBody,
    work: Callable[[LoadedModel], Json],
    *,
    has_template: bool = False,
) -> Response:
    """Runs `work` on a thread, with the model that the body names, and answers with its result."""
    record = RequestRecord.of(request.scope)
    client = record.client

    async def answer() -> AsyncGenerator[Json, None]:
        async with with_tokenizer(pipeline.host, body.model, record) as model:
            result = await pipeline.threads.run(body.size, lambda: work(model), client, has_template=has_template)
        yield result

    return Reply(answer())


@asynccontextmanager
async def with_tokenizer(
    host: Host, name: str | None, record: RequestRecord, *, awaits_switch: bool = True
) -> AsyncIterator[LoadedModel]:
    """The model of this name. A parked one stays parked, but an unloaded one has no tokenizer until it is loaded."""
    slot = note_entry(host, name, record)
    model = host.peek(name)
    if slot and model and (slot.residency.is_parked or not awaits_switch):
        yield model
    else:
        async with host.acquire(name, record.client) as (bound, _):
            yield bound


def encode(model: LoadedModel, text: str, add_special_tokens: bool, field: str = "prompt") -> list[int]:
    """The text may be longer than the context, since clients count tokens to find out what fits."""
    if len(text) > MAX_TEXT_LENGTH:
        raise ApiError(400, f"{field} may have {MAX_TEXT_LENGTH} characters, and has {len(text)}.", field)
    return model.tokenizer.encode_all(text, add_special_tokens)


def decode(model: LoadedModel, tokens: list[int], field: str) -> str:
    check_tokens(tokens, max(model.tokenizer.vocab_size, model.engine.prepared.config.vocab_size), field)
    return model.tokenizer.decode(tokens)
