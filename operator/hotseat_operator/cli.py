"""The `hotseat-operator` command."""

import argparse
import asyncio
import logging
import os
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import yaml
from kubernetes.aio.config.config_exception import ConfigException
from pydantic import ValidationError

from hotseat_operator.cluster import reconcile, watch, work_queue
from hotseat_operator.cluster.api import KubernetesApi, KubernetesError, connect
from hotseat_operator.config.settings import OperatorConfig
from hotseat_operator.monitoring import health
from hotseat_operator.monitoring.metrics import OperatorMetrics
from hotseat_spec import KIND
from hotseat_spec.logs import escape_logs, escaped

logger = logging.getLogger(__name__)

_WORKERS = 16


class StartError(Exception):
    """The operator cannot start, for a reason that its user can fix."""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hotseat-operator",
        description="Runs the ModelServers of a cluster. It must be able to reach their pods' addresses.",
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="settings in YAML, as the chart writes them")
    parser.add_argument("--server-image", help="the image for a ModelServer with no spec.image, in place of the file's")
    parser.add_argument("--router-image", help="the image that has hotseat-router, in place of the file's")
    parser.add_argument("--health-port", type=int, help="answer GET /health and GET /metrics on this port")
    parser.add_argument(
        "--log-level", choices=["debug", "info", "warning"], default="info", help="the lowest level that is logged"
    )
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()

    escape_logs()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    # The level applies to the operator alone, since kopf would log a line for each event.
    logging.getLogger("hotseat_operator").setLevel(options.log_level.upper())
    try:
        asyncio.run(_run(read_config(options.config, options.server_image, options.router_image), options.health_port))
    except StartError as error:
        parser.exit(1, f"hotseat-operator: {escaped(error)}\n")


def read_config(file: Path | None, server_image: str | None, router_image: str | None = None) -> OperatorConfig:
    if not (file or server_image):
        raise StartError("give --config or --server-image")
    try:
        fields = yaml.safe_load(file.read_bytes()) if file else {}
    except (OSError, yaml.YAMLError) as error:
        raise StartError(f"cannot read {file}: {error}") from None
    if isinstance(fields, dict):
        flags = {"serverImage": server_image, "routerImage": router_image}
        fields |= {name: value for name, value in flags.items() if value}
    try:
        return OperatorConfig.model_validate(fields)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc'])) or 'the whole file'}: {each['msg']}" for each in error.errors())
        raise StartError(f"{file} is not valid: {'; '.join(problems)}") from None


async def _run(config: OperatorConfig, health_port: int | None) -> None:
    try:
        connection = await connect()
    except (ConfigException, OSError) as error:
        raise StartError(f"no cluster to talk to; run it in a pod or set KUBECONFIG ({error})") from None
    # A pod's address may pass to another pod, so no connection to a pod is kept open. Their number has no limit,
    # since each router at zero takes one for its long poll.
    async with connection, aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True, limit=0)) as http:
        api = KubernetesApi(connection)
        await _check_access(api, config.namespaces)
        where = ", ".join(config.namespaces) or "all namespaces"
        logger.info("Watching ModelServers in %s; the default server image is %s", where, config.server_image)
        await _operate(reconcile.Reconciler(api, http, config), watch.Watches(config.namespaces), health_port)


async def _operate(reconciler: reconcile.Reconciler, watches: watch.Watches, health_port: int | None) -> None:
    metrics = OperatorMetrics(reconciler.phases)
    queue = work_queue.WorkQueue(metrics.counted(reconciler.reconcile))
    async with AsyncExitStack() as stack:
        if health_port:
            try:
                await stack.enter_async_context(health.serve(None, health_port, watches, queue, metrics))
            except OSError as error:
                raise StartError(f"cannot listen on port {health_port}: {error.strerror}") from None
        async with asyncio.TaskGroup() as group:
            workers = [group.create_task(queue.run(_WORKERS)), group.create_task(reconciler.demand.run(queue.add))]
            # Kopf waits at its exit for every task that began after it did, so the workers must start first.
            await asyncio.sleep(0)
            await watches.run(queue.add, _give_up)
            for task in workers:
                task.cancel()


def _give_up(error: BaseException) -> None:
    """Ends the process at once, since an orderly exit would hang. All state is in the cluster."""
    logger.error("Exiting, because a watch has failed: %r", error.__cause__ or error)
    os._exit(1)


async def _check_access(api: KubernetesApi, namespaces: tuple[str, ...]) -> None:
    """Kopf looks for the CRD only once, and would silently watch nothing if the CRD were missing."""
    try:
        for namespace in namespaces or (None,):
            await api.find(KIND, namespace, limit="1")
    except KubernetesError as error:
        cause = "the ModelServer CRD is not installed" if error.code == 404 else str(error)
        raise StartError(f"cannot list ModelServers: {cause}") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartError(f"cannot reach the Kubernetes API: {str(error) or 'it timed out'}") from None
