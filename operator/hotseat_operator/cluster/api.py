"""The few calls to the Kubernetes API that the operator makes, on plain JSON objects."""

import json
import os
import re
from typing import Any

from kubernetes.aio import client, config

from hotseat_operator.workloads.names import Object
from hotseat_spec import GROUP, KIND, PLURAL, VERSION

FIELD_MANAGER = "hotseat-operator"
# Each kind has its API group, its version and its plural.
RESOURCES = {
    KIND: (GROUP, VERSION, PLURAL),
    "Deployment": ("apps", "v1", "deployments"),
    "ConfigMap": ("", "v1", "configmaps"),
    "Event": ("", "v1", "events"),
    "PersistentVolumeClaim": ("", "v1", "persistentvolumeclaims"),
    "Pod": ("", "v1", "pods"),
    "PodDisruptionBudget": ("policy", "v1", "poddisruptionbudgets"),
    "Service": ("", "v1", "services"),
}

_TIMEOUT_SECONDS = 30
# Given a bare apply-patch+yaml, the client would encode the body itself, and get emoji wrong.
_APPLY_PATCH = "application/apply-patch+yaml; charset=utf-8"


class KubernetesError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


async def connect() -> client.ApiClient:
    """A client with the pod's service account, or outside a cluster with the current kubeconfig."""
    configuration = client.Configuration()
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
    else:
        await config.load_kube_config(client_configuration=configuration)  # type: ignore[no-untyped-call]
    return client.ApiClient(configuration)


class KubernetesApi:
    def __init__(self, connection: client.ApiClient) -> None:
        self._connection = connection

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        try:
            return await self._call("GET", _path(kind, namespace, name))
        except KubernetesError as error:
            if error.code == 404:
                return None
            raise

    async def find(self, kind: str, namespace: str | None, **selectors: str) -> list[Object]:
        """Lists the objects of a kind, in all namespaces if none is given."""
        found = await self._call("GET", _path(kind, namespace), None, "application/json", **selectors)
        return [{"apiVersion": found["apiVersion"], "kind": kind} | item for item in found["items"]]

    async def create(self, body: Object, **query: str) -> None:
        await self._call("POST", _path(body["kind"], body["metadata"]["namespace"]), body, "application/json", **query)

    async def apply(self, body: Object, **query: str) -> None:
        """Server-side apply. It takes fields from other managers only if a UID shows that the object is owned."""
        force = "true" if "uid" in body["metadata"] else "false"
        text = _as_yaml(body)
        await self._call("PATCH", _path_of(body), text, _APPLY_PATCH, fieldManager=FIELD_MANAGER, force=force, **query)

    async def refusal(self, body: Object) -> str | None:
        """What the API server would say against applying the object, if anything. Nothing is written."""
        exists = "uid" in body["metadata"]
        try:
            if exists:
                await self.apply(body, dryRun="All")
            else:
                # Unlike an apply, a create fails if somebody else has an object of that name.
                await self.create(body, dryRun="All", fieldValidation="Strict")
        except KubernetesError as error:
            # An apply with an unknown field or a value of the wrong type gets a 500, whose message alone tells it
            # from a fault of the API server.
            malformed = error.code == 500 and ("typed patch" in str(error) or "quantit" in str(error))
            if malformed or error.code in (400, 403, 422) or (error.code == 409 and not exists):
                return f"Kubernetes refuses the {body['kind']}: {error}"
            raise
        return None

    async def write_status(self, resource: Object, status: Object) -> None:
        """Fails with 409 if the resource has changed since it was read."""
        await self._call("PUT", f"{_path_of(resource)}/status", resource | {"status": status})

    async def annotate(self, kind: str, namespace: str, name: str, annotations: dict[str, str]) -> None:
        patch = {"metadata": {"annotations": annotations}}
        await self._call("PATCH", _path(kind, namespace, name), patch, "application/merge-patch+json")

    async def delete(self, body: Object) -> None:
        await self._call("DELETE", _path_of(body), {"preconditions": {"uid": body["metadata"]["uid"]}})

    async def _call(
        self, method: str, path: str, body: Object | bytes | None = None, type: str = "application/json", **query: str
    ) -> Object:
        _, url, headers, _, _ = await self._connection.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": type},
            auth_settings=["BearerToken"],
        )
        response: Any = await self._connection.call_api(method, url, headers, body, _request_timeout=_TIMEOUT_SECONDS)
        content = await response.read()
        if response.status >= 400:
            raise KubernetesError(response.status, _message(content))
        result: Object = json.loads(content)
        return result


def _path(kind: str, namespace: str | None, name: str | None = None) -> str:
    group, version, plural = RESOURCES[kind]
    root = f"/apis/{group}" if group else "/api"
    return "/".join(filter(None, [root, version, namespace and f"namespaces/{namespace}", plural, name]))


def _path_of(body: Object) -> str:
    return _path(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"])


def _as_yaml(body: Object) -> bytes:
    """JSON that is also YAML, which allows neither raw control characters nor escaped surrogate pairs."""
    text = json.dumps(body, ensure_ascii=False)
    return re.sub("[\x7f-\uffff]", lambda match: f"\\u{ord(match[0]):04x}", text).encode()


def _message(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return content.decode(errors="replace").strip()
