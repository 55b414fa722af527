"""What the page must know of the models, beyond /status. No API says what kind a model is, or its defaults."""

from typing import Literal

from hotseat_server.hosting.host import Host
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import Json


def model_facts(models: Host) -> list[Json]:
    """One entry for each model and adapter that a request may name, with the loaded one first."""
    try:
        listings = models.listings()
    except ApiError:  # the first model is still loading, or has failed
        return []
    served = _latest(models)
    loaded = (*served.names, *served.adapters) if served else ()
    bases = {name for name, listing in listings.items() if listing.parent is None}
    # One model is offered once, by its last name, which is its source's.
    aliases = served.names[:-1] if served and bases == set(served.names) else ()
    return [
        {"name": name, "isAdapter": name not in bases, "context": listing.context}
        | ({"kind": _kind(served), "defaults": served.sampling_defaults()} if served and name in loaded else {})
        for name, listing in listings.items()
        if name not in aliases
    ]


def _latest(models: Host) -> LoadedModel | None:
    try:
        return models.latest()
    except ApiError:
        return None


def _kind(served: LoadedModel) -> Literal["embedding", "chat", "text"]:
    if served.engine.prepared.config.pooling is not None:
        return "embedding"
    return "chat" if served.tokenizer.data.chat_template else "text"
