"""The error for a response or an item that is not stored. A router gives it too, for a replica that is gone."""

from hotseat_spec.errors import ApiError

NOT_STORED_CODES = {
    None: "response_not_found",
    "previous_response_id": "previous_response_not_found",
    "input": "item_not_found",
}
"""By the field that has the id, which is None if the path has it."""


def not_stored(name: str, param: str | None) -> ApiError:
    problem = (
        f"{name[:100]!r} is not stored here for this API key. A response is lost when the store is full or its server "
        "restarts, and is not kept with store: false."
    )
    if param is None:
        return ApiError(404, problem, code=NOT_STORED_CODES[param])
    advice = (
        "Send the whole conversation as input. Vercel's AI SDK does so with providerOptions: {openai: {store: false}}."
    )
    return ApiError(400, f"{problem} {advice}", param, NOT_STORED_CODES[param])
