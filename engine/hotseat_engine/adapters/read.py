"""All that can be done, and can go wrong, before an engine is given an adapter."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from hotseat_engine.adapters.convert import convert_lora, convert_soft_prompt
from hotseat_engine.adapters.fetch import fetch, weights_file
from hotseat_engine.adapters.info import AdapterInfo
from hotseat_engine.adapters.loaded import SOFT_PROMPT
from hotseat_engine.adapters.options import LoraOptions, bad_adapter, read_options
from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.formats.tensor_files import read_tensors
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.weights import CheckpointWeights
from hotseat_engine.spec.prepared import OnProgress, Prepared, no_progress
from hotseat_spec.settings import AdapterSettings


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
        folder, commit = fetch(adapter, commit, cache, allow_pickle, on_progress)
        tensors = _read_folder(folder, prepared, allow_pickle)
    except ModelError as error:
        reason = "BadAdapter" if error.reason in ("BadConfig", "BadWeights", "UnsupportedModel") else error.reason
        raise ModelError(reason, f"The adapter {adapter.name} cannot be used. {error}") from None
    return AdapterInfo(_hash(tensors), len(tensors.get(SOFT_PROMPT, ())), commit), tensors


def check_takes_adapters(prepared: Prepared) -> None:
    if prepared.config.pooling is not None:
        raise bad_adapter("The model is an embedding model, and those take no adapters. Merge it into the model.")
    if not prepared.config.native:
        family = prepared.config.family
        raise bad_adapter(f"A {family} model runs as the code of `transformers`, and takes no adapters.")


def _read_folder(folder: Path, prepared: Prepared, allow_pickle: bool) -> dict[str, Tensor]:
    options = read_options(folder)
    stored = {tensor.name: tensor for tensor in read_tensors(weights_file(folder, allow_pickle))}
    if isinstance(options, LoraOptions):
        return convert_lora(stored, options, CheckpointWeights(Path(prepared.folder), prepared.config))
    return convert_soft_prompt(stored, options, prepared)


def _hash(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{tuple(tensors[name].shape)}".encode())
        digest.update(tensors[name].numpy().data)
    return digest.hexdigest()[:32]
