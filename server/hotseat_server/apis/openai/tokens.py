"""The tokenizer's routes, as vLLM and Aphrodite have them."""

from collections.abc import AsyncGenerator, Callable

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from hotseat_engine.api.request import check_tokens
from hotseat_server.apis.openai.conversation import MAX_MESSAGES, Conversation, Message
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.body import Body, Items
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import Json, Reply

MAX_TEXT_LENGTH = 1 << 20


class ForModel(Body):
    model: str | None = None


class TokenizeRequest(ForModel, Conversation):
    """Either a prompt or messages."""

    prompt: str | None = None
    messages: Items[Message] = Field([], max_length=MAX_MESSAGES)
    add_special_tokens: bool | None = None
    """True for a prompt, and false for messages."""
    return_token_strs: bool = False


class DetokenizeRequest(ForModel):
    tokens: Items[StrictInt] = Field(max_length=MAX_TEXT_LENGTH)


def on_tokenizer(pipeline: Pipeline, body: ForModel, work: Callable[[LoadedModel], Json]) -> Response:
    """Answers with what `work` returns, on a thread."""

    async def answer() -> AsyncGenerator[Json, None]:
        async with pipeline.models.acquire(body.model) as (served, _):
            result = await pipeline.threads.run(body, lambda: work(served))
        yield result

    return Reply(answer())


def encode(served: LoadedModel, text: str, add_special_tokens: bool, field: str = "prompt") -> list[int]:
    """Also past the model's context, since that is how clients find out what fits."""
    if len(text) > MAX_TEXT_LENGTH:
        raise ApiError(400, f"{field} may have {MAX_TEXT_LENGTH} characters, and has {len(text)}.", field)
    return served.tokenizer.encode_all(text, add_special_tokens)


def decode(served: LoadedModel, tokens: list[int], field: str) -> str:
    check_tokens(tokens, max(served.tokenizer.vocab_size, served.engine.prepared.config.vocab_size), field)
    return served.tokenizer.decode(tokens)


def tokenizer_routes(pipeline: Pipeline) -> APIRouter:
    router = APIRouter(tags=["Tokenizer"])

    @router.post("/tokenize", openapi_extra=TokenizeRequest.openapi())
    async def tokenize(request: Request) -> Response:
        body = await TokenizeRequest.read(request)
        if (body.prompt is None) != bool(body.messages):
            raise ApiError(400, "Give either prompt or messages.", "prompt")

        def work(served: LoadedModel) -> Json:
            text = body.render(served.tokenizer, served.settings) if body.prompt is None else body.prompt
            special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
            tokens = encode(served, text, special, "messages" if body.messages else "prompt")
            answer = {
                "tokens": tokens,
                "count": len(tokens),
                "max_model_len": served.engine.prepared.plan.max_model_len,
            }
            if body.return_token_strs:
                answer["token_strs"] = list(map(served.tokenizer.backend.id_to_token, tokens))
            return answer

        return on_tokenizer(pipeline, body, work)

    @router.post("/detokenize", openapi_extra=DetokenizeRequest.openapi())
    async def detokenize(request: Request) -> Response:
        body = await DetokenizeRequest.read(request)
        return on_tokenizer(pipeline, body, lambda served: {"prompt": decode(served, body.tokens, "tokens")})

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        data = pipeline.models.latest().tokenizer.data
        return {**data.special_tokens, "chat_template": data.chat_template}

    return router
