"""Compiles a guide to a grammar in a short-lived process, where a crash or a hang harms nothing else."""

import asyncio
import contextlib
import json
import signal
import sys
from collections import OrderedDict

from hotseat_server.generation.guides import Guide, check_guide_length
from hotseat_server.http.errors import ApiError
from hotseat_server.http.turns import FairSemaphore

_COMPILE_SECONDS = 10
_MAX_PROCESSES = 4
_MAX_CACHED = 128


class GrammarCompiler:
    """Only a grammar that has compiled within bounds of time, memory and stack gets to an engine."""

    def __init__(self) -> None:
        self._processes = FairSemaphore(_MAX_PROCESSES)
        self._cache: OrderedDict[Guide, tuple[str | None, str | None]] = OrderedDict()

    async def compile(self, guide: Guide, client: str) -> str:
        check_guide_length(guide.text, guide.param)
        if guide not in self._cache:
            async with self._processes.held_by(client):
                self._cache[guide] = self._cache.get(guide) or await _compile(guide)
        self._cache.move_to_end(guide)
        grammar, problem = self._cache[guide]
        if len(self._cache) > _MAX_CACHED:
            self._cache.popitem(last=False)
        if grammar is None:
            raise ApiError(400, f"{guide.param} cannot be used: {problem}.", guide.param)
        return grammar


async def _compile(guide: Guide) -> tuple[str | None, str | None]:
    """The grammar, or else why there is none."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        "-m",
        "hotseat_server.generation.grammars",
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        async with asyncio.timeout(_COMPILE_SECONDS):
            try:
                answer, _ = await process.communicate(json.dumps([guide.kind, guide.text]).encode())
            except RuntimeError:
                # This is uvloop's error for a write to a process that has ended already.
                await process.wait()
    except TimeoutError:
        # Raising keeps this out of the cache, since the machine may only have been busy.
        raise ApiError(400, f"{guide.param} did not compile within {_COMPILE_SECONDS} s.", guide.param) from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode == -signal.SIGKILL:
        # The program's own limits end it by other signals, so this is no verdict on the grammar, and is not cached.
        raise ApiError(503, f"The process that compiled {guide.param} was killed, most likely because memory ran out.")
    if process.returncode != 0:
        return None, "it is too large or too deeply nested to compile"
    grammar, problem = json.loads(answer)
    return grammar, problem
