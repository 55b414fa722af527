"""What the page must know of the models, beyond /status. No API gives a model's sampling defaults."""

from hotseat_server.hosting.capabilities import Capability, capabilities_of
from hotseat_server.hosting.host import Host, Listing
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import Json
from hotseat_spec.assignment import MODEL_LIST

# The first capability that a model has is its kind. watch.js has the same table, for models that are not loaded.
_KINDS = {
    Capability.CHAT: "chat",
    Capability.COMPLETIONS: "text",
    Capability.RERANK: "reranker",
    Capability.EMBEDDINGS: "embedding",
}


def model_facts(host: Host) -> list[Json]:
    """One entry for each model and adapter that a request may name. An unloaded model has fewer facts."""
    try:
        listings = host.listings()
    except ApiError:  # the first model is still loading, or has failed
        return []
    only = None if host.status().wanted == MODEL_LIST.status() else host.peek(None)
    bases = {name for name, listing in listings.items() if listing.parent is None}
    # A server's only model is offered once, under the last of its names, which comes from its source.
    aliases = only.names[:-1] if only and bases == set(only.names) else ()
    return [_facts(name, listing, host.peek(name)) for name, listing in listings.items() if name not in aliases]


def _facts(name: str, listing: Listing, model: LoadedModel | None) -> Json:
    facts: Json = {"name": name, "isAdapter": listing.parent is not None, "context": listing.context}
    if listing.parent is not None:
        facts["parent"] = listing.parent
    if model and name in (*model.names, *model.adapters):
        facts |= {"kind": _kind(model), "defaults": model.sampling_defaults()}
    return facts


def _kind(model: LoadedModel) -> str:
    offered = capabilities_of(model.engine.prepared)
    return next(kind for capability, kind in _KINDS.items() if capability in offered)
