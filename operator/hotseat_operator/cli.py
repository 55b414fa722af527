"""The `hotseat-operator` command."""

import argparse
import asyncio
import logging

import aiohttp
from kubernetes.aio.config.config_exception import ConfigException

from hotseat_operator.api import Api, ApiError, connect
from hotseat_operator.reconcile import Reconciler
from hotseat_operator.watch import watch
from hotseat_operator.work_queue import WorkQueue

logger = logging.getLogger(__name__)

_WORKERS = 16


class StartError(Exception):
    """The operator cannot begin, for a reason that its user can mend."""


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="hotseat-operator",
        description="Runs the ModelServers of a cluster. It must be able to reach their pods' addresses.",
    )
    parser.add_argument("--server-image", required=True, help="the image for a ModelServer with no spec.image")
    parser.add_argument("--health-port", type=int, help="answer GET /health on this port")
    parser.add_argument("--log-level", choices=["debug", "info", "warning"], default="info")
    options = parser.parse_args()

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    # Kopf would log a line for each event that it passes on.
    logging.getLogger("hotseat_operator").setLevel(options.log_level.upper())
    try:
        asyncio.run(_run(options.server_image, options.health_port))
    except StartError as error:
        parser.exit(1, f"hotseat-operator: {error}\n")


async def _run(server_image: str, health_port: int | None) -> None:
    try:
        connection = await connect()
    except (ConfigException, OSError) as error:
        raise StartError(f"no cluster to talk to; run it in a pod or set KUBECONFIG ({error})") from None
    # A pod's address may pass to another pod, so connections to them are not kept.
    async with connection, aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
        api = Api(connection)
        await _check_access(api)
        logger.info("Watching ModelServers in all namespaces; the default server image is %s", server_image)
        queue = WorkQueue(Reconciler(api, http, server_image).reconcile)
        async with asyncio.TaskGroup() as group:
            workers = group.create_task(queue.run(_WORKERS))
            # On its way out, kopf waits for every task that began after it did.
            await asyncio.sleep(0)
            await watch(queue.add, health_port)
            workers.cancel()


async def _check_access(api: Api) -> None:
    """Kopf looks for the CRD only once, and if it were missing would watch nothing without a word."""
    try:
        await api.check_access()
    except ApiError as error:
        cause = "the ModelServer CRD is not installed" if error.code == 404 else str(error)
        raise StartError(f"cannot list ModelServers: {cause}") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartError(f"cannot reach the Kubernetes API: {str(error) or 'it timed out'}") from None
