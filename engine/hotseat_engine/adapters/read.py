"""All that can be done, and can go wrong, before an engine is given an adapter."""

import hashlib
import math
from collections.abc import Iterable, Mapping

from torch import Tensor

from hotseat_engine.adapters.convert import convert
from hotseat_engine.adapters.fetch import ADAPTER_FILES, adapter_job, fetch_adapter, weights_file
from hotseat_engine.adapters.info import AdapterInfo
from hotseat_engine.adapters.loaded import SOFT_PROMPT
from hotseat_engine.adapters.options import bad_adapter, read_options
from hotseat_engine.adapters.size import loaded_bytes
from hotseat_engine.api.errors import ModelError, size_text
from hotseat_engine.loading.formats.checkpoint import StoredTensor
from hotseat_engine.loading.formats.tensor_files import read_tensors, without_mapping
from hotseat_engine.loading.machine import free_memory
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.sources.disk import explaining_disk_errors
from hotseat_engine.spec.prepared import OnProgress, Prepared, no_progress
from hotseat_engine.spec.stamps import stamp, unchanged
from hotseat_spec.settings import AdapterSettings

# Each value is held in float32, and safetensors makes two more copies while it writes the converted file.
_BYTES_TO_CONVERT = 12


def read_adapter(
    adapter: AdapterSettings,
    prepared: Prepared,
    cache: WeightCache,
    allow_pickle: bool = False,
    commit: str | None = None,
    on_progress: OnProgress = no_progress,
) -> tuple[AdapterInfo, dict[str, Tensor]]:
    """The tensors are for `Engine.load_adapter`. `commit` is what an earlier call resolved the source to."""
    try:
        check_takes_adapters(prepared)
        folder, commit = fetch_adapter(adapter, commit, adapter_job(allow_pickle, cache, on_progress))
        with explaining_disk_errors(f"The folder {folder}"):
            stamps = {str(folder / name): stamp(folder / name) for name in ADAPTER_FILES}
        with unchanged(stamps), without_mapping():
            options = read_options(folder)
            stored = list(read_tensors(weights_file(folder, allow_pickle)))
            _check_room_to_convert(stored, prepared)
            tensors = convert(stored, options, prepared)
    except ModelError as error:
        reason = "BadAdapter" if error.reason in ("BadConfig", "BadWeights", "UnsupportedModel") else error.reason
        raise ModelError(reason, f"The adapter {adapter.name} cannot be used. {error}", error.retry_after) from None
    soft_tokens = len(tensors.get(SOFT_PROMPT, ()))
    return AdapterInfo(_hash(tensors), soft_tokens, commit, loaded_bytes(tensors, prepared)), tensors


def check_takes_adapters(prepared: Prepared) -> None:
    if prepared.config.pooling is not None:
        raise bad_adapter("Embedding models and rerankers take no adapters. Merge it into the model.")
    if not prepared.config.native:
        family = prepared.config.family
        raise bad_adapter(f"A {family} model runs as the code of `transformers`, and takes no adapters.")


def _check_room_to_convert(stored: Iterable[StoredTensor], prepared: Prepared) -> None:
    """An engine may be serving, and would be the first that the system kills if memory ran out."""
    # A copy of the model's embeddings is only compared with the original.
    num_values = sum(math.prod(each.shape) for each in stored if each.shape != prepared.config.embedding().shape)
    if (needed := _BYTES_TO_CONVERT * num_values) > (free := free_memory()):
        problem = f"Converting it takes {size_text(needed)} of memory for a moment, and {size_text(free)} is free."
        raise ModelError("OutOfMemory", problem)


def _hash(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{tuple(tensors[name].shape)}".encode())
        digest.update(tensors[name].numpy().data)
    return digest.hexdigest()[:32]
