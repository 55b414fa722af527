from msgspec.structs import replace

from hotseat_engine import LLM
from hotseat_engine.loading import prepare


def as_on_a_gpu(monkeypatch, folder, **settings):
    """On the CPU, but with padded steps, sampling by the kernels, and async scheduling."""
    with monkeypatch.context() as patch:
        make_plan = prepare.make_plan
        patch.setattr(
            prepare, "make_plan", lambda *given: replace(make_plan(*given), replay="padded", async_scheduling=True)
        )
        return LLM(folder, device="cpu", **{"speculative_tokens": 0} | settings)
