"""What the page must know of the models, beyond /status. No API says what kind a model is, or its defaults."""

from typing import Literal

from hotseat_server.hosting.capabilities import Capability, capabilities_of
from hotseat_server.hosting.host import Host
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import Json


def model_facts(host: Host) -> list[Json]:
    """One entry for each model and adapter that a request may name, with the loaded one first."""
    try:
        listings = host.listings()
    except ApiError:  # the first model is still loading, or has failed
        return []
    model = host.default.gate.latest
    loaded = (*model.names, *model.adapters) if model else ()
    bases = {name for name, listing in listings.items() if listing.parent is None}
    # A model with aliases is offered once, under the last of its names, which comes from its source.
    aliases = model.names[:-1] if model and bases == set(model.names) else ()
    return [
        {"name": name, "isAdapter": name not in bases, "context": listing.context}
        | ({"kind": _kind(model), "defaults": model.sampling_defaults()} if model and name in loaded else {})
        for name, listing in listings.items()
        if name not in aliases
    ]


def _kind(model: LoadedModel) -> Literal["embedding", "chat", "text"]:
    if model.engine.prepared.config.pooling is not None:
        return "embedding"
    return "chat" if Capability.CHAT in capabilities_of(model.engine.prepared) else "text"
