"""The tokenizer's routes, as vLLM and Aphrodite have them."""

from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from hotseat_server.apis.common.tokenizer import (
    MAX_TEXT_LENGTH,
    TokenizerBody,
    decode,
    encode,
    on_tokenizer,
    with_tokenizer,
)
from hotseat_server.apis.openai.messages import MAX_MESSAGES, ChatFields, Message
from hotseat_server.chat.template import TemplatedChat
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.body import Items
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json, Reply


class TokenizeRequest(TokenizerBody, ChatFields):
    """Either a prompt or messages."""

    prompt: str | None = None
    messages: Items[Message] = Field([], max_length=MAX_MESSAGES)
    add_special_tokens: bool | None = None
    """True for a prompt, and false for messages."""
    return_token_strs: bool = False


class DetokenizeRequest(TokenizerBody):
    tokens: Items[StrictInt] = Field(max_length=MAX_TEXT_LENGTH)


def tokenizer_routes(pipeline: Pipeline) -> APIRouter:
    router = APIRouter(tags=["Tokenizer"])

    @router.post("/tokenize", openapi_extra=TokenizeRequest.openapi())
    async def tokenize(request: Request) -> Response:
        body = await TokenizeRequest.read(request)
        if (body.prompt is None) != bool(body.messages):
            raise ApiError(400, "Give either prompt or messages.", "prompt")

        def work(model: LoadedModel) -> Json:
            if (text := body.prompt) is None:
                text = TemplatedChat(body.conversation(), model.tokenizer, model.settings).render()
            special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
            tokens = encode(model, text, special, "messages" if body.messages else "prompt")
            answer = {"tokens": tokens, "count": len(tokens), "max_model_len": model.engine.prepared.plan.max_model_len}
            if body.return_token_strs:
                answer["token_strs"] = list(map(model.tokenizer.backend.id_to_token, tokens))
            return answer

        return on_tokenizer(pipeline, request, body, work, has_template=bool(body.messages))

    @router.post("/detokenize", openapi_extra=DetokenizeRequest.openapi())
    async def detokenize(request: Request) -> Response:
        body = await DetokenizeRequest.read(request)
        return on_tokenizer(pipeline, request, body, lambda model: {"prompt": decode(model, body.tokens, "tokens")})

    @router.get("/tokenizer_info")
    async def tokenizer_info(request: Request, model: str | None = None) -> Response:
        async def answer() -> AsyncGenerator[Json, None]:
            record = RequestRecord.of(request.scope)
            async with with_tokenizer(pipeline.host, model, record, awaits_switch=False) as found:
                data = found.tokenizer.data
            yield {**data.special_tokens, "chat_template": data.chat_template}

        return Reply(answer())

    return router
