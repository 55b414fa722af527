"""The error shape of Aphrodite's admin routes. The adapter routes that vLLM named keep OpenAI's shape."""

from hotseat_server.apis.common.dialect import ErrorShape

ADMIN_ERRORS = ErrorShape(
    lambda error: {"status": "error", "message": str(error)}, ("/v1/model/", "/v1/lora/", "/v1/soft_prompt/")
)
