"""Loads a model with `transformers`, and puts our paged attention in place of its own."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.models.batch import Batch, LayerCache
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.unread import is_harmless, unread_error
from hotseat_kernels.interface import Attention, Kernels

_PAGED = "hotseat"


@dataclass(frozen=True, slots=True)
class _AttentionInputs:
    """Travels to attention among the model's keyword arguments."""

    kernels: Kernels
    batch: Batch
    layers: Iterator[tuple[LayerCache, int]]
    """A cache and a window for each call of attention, in turn."""


class TransformersModel:
    def __init__(
        self, config: ModelConfig, folder: Path, kernels: Kernels, compile: bool, on_loaded: Callable[[int], None]
    ) -> None:
        """Loads the weights, and tells `on_loaded` the number of parameters in each."""
        assert config.transformers is not None
        self._config, self._code, self._kernels = config, config.transformers, kernels
        self._windows = [layer.mixer.window for layer in config.layers if isinstance(layer.mixer, AttentionSpec)]
        model = _load(folder, kernels.activation_dtype, self._code.is_remote, config.allow_pickle)
        for weight in model.parameters():
            # The weight may be a view of its file, which can be overwritten while we serve, so it is copied.
            weight.data = weight.data.to(kernels.device, copy=True)
            on_loaded(weight.numel())
        for buffer in model.buffers():
            buffer.data = buffer.data.clone()
        model.to(kernels.device).requires_grad_(False)
        uncompiled = torch.compiler.disable(_attend)  # type: ignore[no-untyped-call]
        transformers.AttentionInterface.register(_PAGED, uncompiled)
        # transformers makes no mask for a name that it has no mask function for.
        model.config._attn_implementation = _PAGED
        self._picks_rows = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._model = torch.compile(model, dynamic=True) if compile else model

    def forward(self, batch: Batch, caches: list[LayerCache | None]) -> Tensor:
        """Writes the batch's keys and values to the caches, and returns float32 logits for its output rows."""
        rows = batch.output_rows.long()
        present = [cache for cache in caches if cache is not None]
        step = _AttentionInputs(self._kernels, batch, zip(present, self._windows, strict=True))
        options: dict[str, Any] = {"logits_to_keep": rows} if self._picks_rows else {}
        if self._code.drops_arguments:
            # A mask of four dimensions reaches attention untouched.
            options["attention_mask"] = torch.empty(0, 0, 0, 0)
            vars(options["attention_mask"])["hotseat"] = step
        with torch.no_grad():
            tokens, positions = batch.tokens.long()[None], batch.positions.long()[None]
            output = self._model(input_ids=tokens, position_ids=positions, use_cache=False, hotseat=step, **options)
        logits: Tensor = output.logits[0, :, : self._config.vocab_size]
        return (logits if self._picks_rows else logits[rows]).float().contiguous()


def _load(folder: Path, dtype: torch.dtype, is_remote: bool, allow_pickle: bool) -> Any:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    maker: Any = transformers.AutoModelForCausalLM
    try:
        model, outcome = maker.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation="eager",
            local_files_only=True,
            trust_remote_code=is_remote,
            use_safetensors=None if allow_pickle else True,
            weights_only=True,
            output_loading_info=True,
        )
    except Exception as error:  # transformers has no one type for a bad checkpoint
        raise ModelError("BadWeights", f"transformers cannot load the model: {one_line(error)}.") from None
    # transformers would fill a missing tensor with random numbers.
    if outcome["missing_keys"]:
        raise ModelError("BadWeights", f"The weights lack the tensor {min(outcome['missing_keys'])}.")
    _check_unread(outcome["unexpected_keys"], model.config)
    return model


def _check_unread(names: Iterable[str], config: Any) -> None:
    """`transformers` only warns of a tensor that it has no place for."""
    # The layers for multi-token prediction are numbered on from the model's own.
    text = config.get_text_config()
    extra = range(getattr(text, "num_nextn_predict_layers", None) or 0)
    predictors = [f"layers.{text.num_hidden_layers + index}." for index in extra]
    if unread := [name for name in names if not is_harmless(name) and not any(each in name for each in predictors)]:
        raise unread_error(unread, config.model_type)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    hotseat: _AttentionInputs | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, head_size] to [1, tokens, heads, head_size]."""
    step: _AttentionInputs = hotseat or vars(attention_mask)["hotseat"]
    kernels, batch, (cache, window) = step.kernels, step.batch, next(step.layers)
    queries, keys, values = (
        x[0].transpose(0, 1).to(kernels.activation_dtype).contiguous() for x in (query, key, value)
    )
    kernels.write_kv(cache.kv, queries, keys, values, batch.slots[cache.group])
    kind = Attention(query.shape[-1] ** -0.5 if scaling is None else float(scaling), window, softcap or 0.0)
    return kernels.attention(queries, cache.kv, batch.sequences[cache.group], kind)[None].to(value.dtype), None
