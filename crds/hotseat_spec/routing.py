"""What the operator tells a router, and what a router says of itself."""

from typing import Annotated

from pydantic import WithJsonSchema

from hotseat_spec.base import Record
from hotseat_spec.server_status import Failure
from hotseat_spec.settings import RolloutSettings, ServerSettings

DEMAND_PATH = "/demand"
"""On a router's status port. It answers with the RouterStatus once a request needs a pod, or after DEMAND_SECONDS."""
DEMAND_SECONDS = 25


class Endpoint(Record):
    """A server pod, or a Service of such pods."""

    name: str
    address: str
    """An IPv4 or IPv6 address."""
    port: int = 8000
    status_port: int = 8001


class ListedModel(Record):
    name: str
    aliases: tuple[str, ...] = ()
    """Its other names, with those of the revision before."""
    adapters: tuple[str, ...] = ()


class Routes(Record):
    """Everything that a router needs to know, so that it can restart with nobody to ask."""

    id: str | None = None
    """A hash of the other fields, which a router echoes."""
    name: str
    """The ModelServer's name, which stands for the first model."""
    pods: tuple[Endpoint, ...] = ()
    """The server pods that have an address and are not terminating. Each says at /status what it can answer."""
    service: Endpoint | None = None
    """The Service of those pods, for when they have all been replaced while the operator was down."""
    models: tuple[ListedModel, ...] = ()
    """What the spec and the last good revisions name, so that a router can list and refuse models with no pod."""
    no_pods: str | None = None
    """Why no pod will come, as when spec.replicas is 0. Requests that no pod can take are then refused, not held."""
    rollout: RolloutSettings = RolloutSettings()
    """Only holdTimeout, maxHeldRequests and drainTimeout are set."""
    server: ServerSettings = ServerSettings()
    """Only what a router needs is set, such as rootPath and the allowed origins."""

    def to_json(self) -> str:
        return self.model_dump_json(exclude_unset=True)


class RouterStatus(Record):
    """GET /status on a router's status port."""

    ready: bool
    """It has read its routes and its keys, has asked each pod for its status once, and is not stopping."""
    held: int = 0
    """The requests that wait because no pod can take them. One with no valid key, or for no known model, never does."""
    running: int = 0
    """The requests for a model that have been passed to a pod and have not ended."""
    idle_seconds: float = 0
    """The time since the last held or running request ended, or since the start. 0 while there is one."""
    requests: int = 0
    """How many requests have been held or passed to a pod since the start. It tells a restart from a recent request."""
    routes_id: str | None = None
    """The id of the routes that it follows."""


class RoutingStatus(Record):
    """The router, and scaling to zero."""

    ready_replicas: int = 0
    """The number of router pods that take requests."""
    at_zero: bool = False
    """The server pods were removed because no request came."""
    since: Annotated[str, WithJsonSchema({"type": "string", "format": "date-time"})] | None = None
    """When `atZero` last changed, or else when the Service began to send requests to the router."""
    failure: Failure | None = None
    """Why the pods went though the wanted revision had not passed. An edit clears it, as does a request if it is
    transient."""
