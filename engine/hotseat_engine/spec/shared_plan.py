"""Cuts an engine's plan down for a device that other engines use too. The result does not depend on those others."""

from msgspec.structs import replace

from hotseat_engine.spec.cache_plan import CachePlan
from hotseat_engine.spec.plan import NCCL_BYTES, Plan
from hotseat_spec.settings import EngineSettings

# However small the model is, its cache has room for this many sequences of this many tokens.
_MIN_BATCH = 16
_MIN_BATCH_TOKENS = 512
# An engine that has a GPU to itself takes its graphs from what its plan leaves free. Beside others, it reserves them.
_GRAPH_BYTES = 768 << 20


def for_shared_device(plan: Plan, settings: EngineSettings) -> Plan:
    """`plan` is what `make_plan` gave for these settings. The context stays as long as it is there."""
    has_own_share = plan.device == "cuda" and "gpu_memory_utilization" in settings.model_fields_set
    if plan.cache_is_automatic and not has_own_share:
        plan = plan.with_cache(_modest_cache(plan))
    if plan.machine.gpu_bytes is None:
        return replace(plan, shares_device=True)
    limit = int(plan.machine.gpu_bytes * settings.gpu_memory_utilization)
    budget = min(plan.gpu_bytes + _GRAPH_BYTES, limit)
    gpu_bytes = min(budget + (NCCL_BYTES if plan.ranks > 1 else 0), limit)
    return replace(plan, shares_device=True, gpu_bytes=gpu_bytes, gpu_budget=plan.gpu_budget and budget)


def _modest_cache(plan: Plan) -> CachePlan:
    """As large as a rank's weights, or as the context and a small batch need. No pool is larger than it is alone."""
    alone, length, max_sequences = plan.cache, plan.max_model_len, plan.max_num_seqs
    least = alone.for_small_batch(length, min(max_sequences, _MIN_BATCH), _MIN_BATCH_TOKENS).capped_by(alone)
    # A model whose weights fill most of the device leaves half of the rest, so that a small one fits beside it.
    wanted = min(plan.weight_bytes // plan.ranks, (plan.cache_bytes + plan.free_bytes()) // 2)
    return least.grown_to(wanted, length, max_sequences).capped_by(alone)
