"""Compiles one guide within limits. It reads [kind, text] as JSON, and writes [grammar, error]."""

import json
import resource
import sys

import msgspec

from hotseat_engine.api.errors import RequestError
from hotseat_engine.grammars import translate
from hotseat_engine.lifetime import resume_when_orphaned
from hotseat_server.generation.grammars.calls import Calls, calls_grammar
from hotseat_server.generation.grammars.rules import GuideKind
from hotseat_server.generation.grammars.schemas import fit_schema

_MEMORY_BYTES = 1 << 30
# This is at most half of an engine thread's stack on Linux, so a grammar that would overflow that one fails here.
_STACK_BYTES = 1 << 20
# The server ends this program much sooner, unless the server has been killed.
_CPU_SECONDS = 60


def compile_guide(kind: GuideKind, text: str) -> str:
    if kind == "calls":
        return translate("grammar", calls_grammar(msgspec.convert(json.loads(text), Calls)))
    return translate(kind, json.dumps(fit_schema(json.loads(text))) if kind == "json_schema" else text)


def main() -> None:
    resume_when_orphaned()
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, _STACK_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        json.dump([compile_guide(*json.load(sys.stdin)), None], sys.stdout)
    except RequestError as error:
        json.dump([None, str(error)], sys.stdout)


if __name__ == "__main__":
    main()
