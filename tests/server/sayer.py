"""The real routes in this process, over an engine that says whatever a test tells it to."""

from hotseat_engine.api.request import Delta, Sample
from tests.server.test_rerun import A, Rig
from tests.support.models import prepared
from tests.support.scripted import write_scripted

CONTEXT = 2048


def prepare_model(folder):
    return prepared(write_scripted(folder, {"": "a"}, CONTEXT))


class Sayer(Rig):
    """Each of `pieces` is one token of the answer. `prompt` and `params` are what the engine was last asked."""

    def __init__(self, loop, model):
        super().__init__(loop, {A: model})
        self.serve(A)
        # The fake loader makes the tokenizer for a context of its own.
        self.host.serving.tokenizer._context = CONTEXT
        self.pieces, self.cached_tokens = ["Hello."], 0
        self.engine.generate = self._generate

    def post(self, path, **fields):
        return self.wait(self._client.post(path, json=fields))

    async def _generate(self, prompts, client=""):
        ((tokens, self.params),) = prompts
        self.prompt = self.host.serving.tokenizer.decode(tokens)
        for count, piece in enumerate([*self.pieces, ""], 1):
            stop = next((stop for stop in self.params.stop if stop in piece), None)
            reason = "stop" if stop or not piece else "length" if count == self.params.max_tokens else None
            text = piece.partition(stop)[0] if stop else piece
            yield 0, Delta(0, Sample(ord("a"), -1.0, [(ord("a"), -1.0)]), text, reason, self.cached_tokens, stop)
            if reason:
                return
