"""Has kopf watch the cluster, and tells which ModelServer each change concerns.

There are only event handlers. Kopf's other kinds add finalizers or annotations, and miss a deleted child.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp
import kopf

from hotseat_operator.cluster.api import RESOURCES
from hotseat_operator.workloads.names import OWNER_LABEL, ROUTER_LABEL, SERVER_LABEL, Key
from hotseat_spec import GROUP, PLURAL, VERSION

_CHILDREN = [RESOURCES[kind] for kind in ("Deployment", "Service", "ConfigMap", "Pod", "PodDisruptionBudget")]


class Watches:
    """One watch for each kind in each namespace, and when each last proved to work.

    Events prove nothing, since a quiet cluster has none. So the API server is asked to end every watch after
    `period` seconds, and a watch works if it keeps reaching that end. A watch falls silent if kopf never started it,
    if it cannot connect, or if its connection delivers nothing.
    """

    def __init__(self, namespaces: Sequence[str], period: int = 60) -> None:
        """With no `namespaces`, all are watched."""
        self.period = period
        self._namespaces = namespaces
        plurals = (PLURAL, *(plural for _, _, plural in _CHILDREN))
        self._last_worked = {
            (plural, namespace): time.monotonic() for plural in plurals for namespace in namespaces or [""]
        }

    def silences(self) -> dict[tuple[str, str], float]:
        """The seconds since each watch last worked, by its resource and its namespace, which is empty for all."""
        return {watch: time.monotonic() - worked for watch, worked in self._last_worked.items()}

    async def run(self, notify: Callable[[Key], None], failed: Callable[[BaseException], None]) -> None:
        """Calls `notify` with a namespace and a name, until SIGTERM or SIGINT.

        Calls `failed` if kopf gives up a watch. Kopf may then wait for ever for its other tasks, and never return.
        """

        def task_ended(task: asyncio.Task[Any]) -> None:
            if not task.cancelled() and (error := task.exception()):
                failed(error)

        async def resource_changed(namespace: str | None, name: str | None, **_: Any) -> None:
            if namespace and name:
                notify((namespace, name))

        async def child_changed(namespace: str | None, labels: kopf.Labels, **_: Any) -> None:
            if namespace and (name := labels.get(SERVER_LABEL) or labels.get(ROUTER_LABEL)):
                notify((namespace, name))

        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        kopf.on.login(registry=registry)(self._log_in)
        kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)(resource_changed)
        for group, version, plural in _CHILDREN:
            kopf.on.event(group, version, plural, id=plural, registry=registry)(child_changed)
            settings.watching.label_selectors[group, version, plural] = OWNER_LABEL

        settings.posting.enabled = False
        # Scanning would need the right to watch all CRDs and namespaces.
        settings.scanning.disabled = True
        settings.watching.server_timeout = self.period
        # A connection that was silently dropped is given up, and tried again.
        settings.watching.client_timeout = settings.watching.inactivity_timeout = self.period * 1.2
        own_tasks = asyncio.all_tasks()
        tasks = await kopf.spawn_tasks(
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide=not self._namespaces,
            namespaces=self._namespaces,
        )
        for task in tasks:
            task.add_done_callback(task_ended)
        await kopf.run_tasks(tasks, ignored=own_tasks)

    async def _log_in(self, **arguments: Any) -> kopf.AiohttpSession:
        """Kopf's own login, but with a session that reports each response. It runs again when the token expires."""
        login = await asyncio.to_thread(kopf.login_via_client, **arguments)
        assert login is not None
        trace = aiohttp.TraceConfig()
        trace.on_request_end.append(self._response_began)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=login.as_ssl_context()),
            headers=login.as_http_headers(),
            trace_configs=[trace],
        )
        return kopf.AiohttpSession(server=login.server, aiohttp_session=session)

    async def _response_began(self, _session: object, _context: object, request: aiohttp.TraceRequestEndParams) -> None:
        if "watch" in request.url.query and request.response.ok:
            *_, scope, namespace, plural = request.url.parts
            watch = plural, namespace if scope == "namespaces" else ""
            request.response.content.on_eof(lambda: self._last_worked.update({watch: time.monotonic()}))
