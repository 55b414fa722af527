"""Has kopf watch the cluster, and tells which ModelServer each change concerns.

There are only event handlers. Kopf's other kinds add finalizers or annotations, and miss a deleted child.
"""

from collections.abc import Callable
from typing import Any

import kopf

from hotseat_operator.names import SERVER_LABEL
from hotseat_spec import GROUP, PLURAL, VERSION

_CHILDREN = (("apps", "v1", "deployments"), ("", "v1", "services"), ("", "v1", "configmaps"), ("", "v1", "pods"))


async def watch(notify: Callable[[tuple[str, str]], None], health_port: int | None) -> None:
    """Calls `notify` with a namespace and a name, until SIGTERM or SIGINT. Raises if a watch dies."""

    async def resource_changed(namespace: str | None, name: str | None, **_: Any) -> None:
        if namespace and name:
            notify((namespace, name))

    async def child_changed(namespace: str | None, labels: kopf.Labels, **_: Any) -> None:
        if namespace and labels.get(SERVER_LABEL):
            notify((namespace, labels[SERVER_LABEL]))

    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    kopf.on.login(registry=registry)(kopf.login_via_client)
    kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)(resource_changed)
    for group, version, plural in _CHILDREN:
        kopf.on.event(group, version, plural, id=plural, registry=registry)(child_changed)
        settings.watching.label_selectors[group, version, plural] = SERVER_LABEL

    settings.posting.enabled = False
    # Scanning would need the right to watch all CRDs and namespaces.
    settings.scanning.disabled = True
    # Without timeouts, a watch whose connection was silently dropped would hang.
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=True,
        liveness_endpoint=f"http://0.0.0.0:{health_port}/health" if health_port else None,
    )
