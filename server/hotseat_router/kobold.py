"""KoboldAI's routes that depend on what one pod remembers."""

import asyncio
import json
from collections import OrderedDict

from aiohttp import web

from hotseat_router import paths
from hotseat_router.call import Call
from hotseat_router.dispatch import Dispatcher
from hotseat_router.fleet import Pod
from hotseat_router.replies import own_json

_MAX_REMEMBERED = 10_000
_NOT_FOUND: dict[str, object] = {
    paths.KOBOLD_CHECK: {"results": [{"text": ""}]},
    paths.KOBOLD_ABORT: {"success": "false", "done": "false"},
    paths.KOBOLD_LOGPROBS: {"logprobs": None},
}


class Kobold:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        # The pod of each caller's latest generation, and of each genkey.
        self._pods: OrderedDict[int, Pod] = OrderedDict()

    def note_generation(self, call: Call, pod: Pod) -> None:
        for key in {_key(call, ""), _key(call, _genkey(call))}:
            self._pods[key] = pod
            self._pods.move_to_end(key)
        while len(self._pods) > _MAX_REMEMBERED:
            self._pods.popitem(last=False)

    def latest_first(self, call: Call) -> list[Pod]:
        """For the figures of the caller's last generation."""
        latest = self._pods.get(_key(call, ""))
        return sorted(self._dispatcher.best_pods(), key=lambda pod: pod is not latest)

    async def find_job(self, call: Call) -> web.Response:
        """Asks about a generation, or aborts it. One that came through another router is looked for in every pod."""
        known = self._pods.get(_key(call, _genkey(call)))
        others = [pod for pod in self._dispatcher.fleet.pods.values() if pod.answers and pod is not known]
        answers: dict[Pod, web.Response] = {}
        # A pod that is draining is no longer listed, but may still have the job.
        for group in ([known] if known and known.answers and (known.requests or known.is_listed) else [], others):
            answers |= await self._ask_all(call, group)
            found = [pod for pod, answer in answers.items() if _has_job(call, answer)]
            if len(found) == 1:
                self.note_generation(call, found[0])
            # As in a server, two jobs that cannot be told apart are shown to neither caller.
            if len(found) == 1 or (found and call.path == paths.KOBOLD_ABORT):
                return answers[found[0]]
        empty = (each for each in answers.values() if not _has_job(call, each))
        return next(empty, own_json(call, _NOT_FOUND[call.path], self._dispatcher.fleet.routes.server))

    async def choose_soft_prompt(self, call: Call) -> web.Response | None:
        """Each pod keeps the choice for itself, so all are told."""
        answers = await self._ask_all(call, self._dispatcher.best_pods())
        return min(answers.values(), key=lambda answer: answer.status, default=None)

    async def _ask_all(self, call: Call, pods: list[Pod]) -> dict[Pod, web.Response]:
        results = await asyncio.gather(*(self._dispatcher.upstream.fetch(call, pod) for pod in pods))
        return {pod: each for pod, each in zip(pods, results, strict=True) if isinstance(each, web.Response)}


def _genkey(call: Call) -> str:
    return call.genkey or call.request.query.get("genkey", "")


def _key(call: Call, genkey: str) -> int:
    return hash((call.key, call.address, call.request.headers.get("x-forwarded-for"), genkey))


def _has_job(call: Call, answer: web.Response) -> bool:
    try:
        return (
            answer.status == 200 and isinstance(answer.body, bytes) and json.loads(answer.body) != _NOT_FOUND[call.path]
        )
    except ValueError:
        return False
