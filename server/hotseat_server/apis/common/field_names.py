"""Makes an error name a field as the client spelled it, and not as the plain request does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from hotseat_engine.api.errors import RequestError
from hotseat_server.generation.request import GenerationRequest
from hotseat_server.http.body import Body
from hotseat_server.http.errors import ApiError

# In messages about these fields, the name is an ordinary word of the sentence, and stays.
_NAMED_IN_PROSE = ("prompt", "grammar")


@contextmanager
def client_field_names(body: Body, request: GenerationRequest, names: Mapping[str, str]) -> Iterator[None]:
    """`names` gives the body's field for each field that the plain request or the engine calls otherwise."""
    try:
        yield
    except ApiError as error:
        error.param = error.param and names.get(error.param, error.param)
        raise
    except RequestError as error:
        if not error.param:
            raise ApiError(400, str(error), None, error.code) from None
        name = body.spelled(names.get(error.param, error.param))
        if error.param == "grammar" and (guide := request.effective_guide()):
            name = guide.param
        message = str(error) if error.param in _NAMED_IN_PROSE else str(error).replace(error.param, name, 1)
        raise ApiError(400, message, name, error.code) from None
