"""With this folder on the PYTHONPATH, an engine kills itself when it has computed a prompt that has the word `poison`.

Each death adds a byte to the file $POISON_DEATHS. Making the file $POISON_ONCE poisons the next prompt, once.
"""

import os
import signal
import sys
from pathlib import Path


def poison(engine_class):
    add, step, poisoned = engine_class.add, engine_class.step, set()
    once, deaths = Path(os.environ["POISON_ONCE"]), Path(os.environ["POISON_DEATHS"])

    def add_and_note(self, request):
        # The tiny model's tokens are bytes.
        if "poison" in "".join(map(chr, request.prompt)) or once.exists():
            poisoned.add(request.id)
        add(self, request)

    def step_or_die(self):
        deltas = step(self)
        if any(delta.request_id in poisoned for delta in deltas):
            once.unlink(missing_ok=True)
            with deaths.open("a") as file:
                file.write("x")
            os.kill(os.getpid(), signal.SIGKILL)
        return deltas

    engine_class.add, engine_class.step = add_and_note, step_or_die


if "hotseat_engine.process.standby" in sys.orig_argv:
    from hotseat_engine.decoding.engine import Engine
    from hotseat_engine.embedding.embedder import Embedder

    poison(Engine)
    poison(Embedder)
