"""The operations on the KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.cpu import _native, addresses, packing
from hotseat_kernels.cpu.base import NativeKernels
from hotseat_kernels.interface import Attention, HeadNorms, KVCache, Rotation, Sequences


@dataclass(frozen=True, slots=True)
class _CpuCache(KVCache):
    native: _native.Cache
    kv_heads: int
    head_size: int
    value_size: int
    latent: bool


class AttentionKernels(NativeKernels):
    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> KVCache:
        keys = torch.empty(num_blocks, kv_heads, head_size, BLOCK_SIZE, dtype=self.cache_dtype)
        values = keys.new_empty(num_blocks, kv_heads, packing.panels(head_size), BLOCK_SIZE, BLOCK_SIZE)
        kind = packing.float_type(keys.dtype)
        native = _native.Cache(keys.data_ptr(), values.data_ptr(), kind, num_blocks, kv_heads, head_size, head_size)
        return _CpuCache(keys, values, native, kv_heads, head_size, head_size, latent=False)

    def new_latent_cache(self, num_blocks: int, latent_size: int, head_size: int) -> KVCache:
        if not 0 < latent_size <= head_size:
            raise ValueError(f"a key of {head_size} cannot hold a latent of {latent_size}")
        keys = torch.empty(num_blocks, 1, head_size, BLOCK_SIZE, dtype=self.cache_dtype)
        kind = packing.float_type(keys.dtype)
        native = _native.Cache(keys.data_ptr(), 0, kind, num_blocks, 1, head_size, latent_size)
        return _CpuCache(keys, keys[:, :, :latent_size], native, 1, head_size, latent_size, latent=True)

    def write_kv(
        self,
        cache: KVCache,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        slots: Tensor,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
    ) -> None:
        assert isinstance(cache, _CpuCache)
        assert not cache.latent
        if (keys is None) != (values is None):
            raise ValueError("keys and values must be given together")
        (rows, heads, _), size = queries.shape, cache.head_size
        self._cpu.write_kv(
            cache.native,
            *addresses.heads(queries, rows, heads, size),
            *addresses.heads(keys, rows, cache.kv_heads, size),
            *addresses.heads(values, rows, cache.kv_heads, size),
            rows, heads, addresses.ints(slots, rows),
            _native_rotation(rotation, rows, size), _native_norms(norms, size),
        )  # fmt: skip

    def write_latent(
        self, cache: KVCache, queries: Tensor, keys: Tensor, slots: Tensor, rotation: Rotation, norm: Tensor, eps: float
    ) -> None:
        assert isinstance(cache, _CpuCache)
        assert cache.latent
        (rows, heads, _), size = queries.shape, cache.head_size
        self._cpu.write_latent(
            cache.native,
            *addresses.heads(queries, rows, heads, size),
            *addresses.rows(keys, rows, size),
            rows, heads, addresses.ints(slots, rows),
            _native_rotation(rotation, rows, size - cache.value_size), addresses.floats(norm, cache.value_size), eps,
        )  # fmt: skip

    def attention(self, queries: Tensor, cache: KVCache, sequences: Sequences, kind: Attention) -> Tensor:
        assert isinstance(cache, _CpuCache)
        rows, heads, _ = queries.shape
        if heads % cache.kv_heads:
            raise ValueError(f"{heads} query heads cannot share {cache.kv_heads} KV heads evenly")
        count, blocks = sequences.context_lens.numel(), sequences.blocks.numel()
        out = self._empty(rows, heads, cache.value_size)
        reach = 0 if kind.position_bias is None else kind.position_bias.shape[1] // 2
        self._cpu.attention(
            cache.native,
            *addresses.heads(queries, rows, heads, cache.head_size),
            rows, heads, count,
            addresses.ints(sequences.query_starts, count + 1),
            addresses.ints(sequences.context_lens, count),
            addresses.ints(sequences.block_starts, count),
            addresses.ints(sequences.blocks, blocks), blocks,
            kind.scale, kind.cap, kind.window, kind.causal, kind.chunked, addresses.floats(kind.sinks, heads),
            addresses.floats(kind.position_bias, heads * (2 * reach + 1)), reach,
            out.data_ptr(),
        )  # fmt: skip
        return out


def _native_rotation(rotation: Rotation | None, rows: int, size: int) -> _native.Rotation:
    if rotation is None:
        return _native.Rotation(0, 0, 0, 0, False)
    length, rotary_dim = rotation.table.shape
    if rotary_dim > size or rotary_dim % 2:
        raise ValueError(f"cannot rotate {rotary_dim} elements of a head of {size}")
    positions, table = addresses.ints(rotation.positions, rows), addresses.floats(rotation.table, length * rotary_dim)
    return _native.Rotation(positions, table, length, rotary_dim, rotation.interleaved)


def _native_norms(norms: HeadNorms | None, size: int) -> _native.HeadNorms:
    if norms is None:
        return _native.HeadNorms(0, 0, 0.0, False)
    queries, keys = addresses.floats(norms.queries, size), addresses.floats(norms.keys, size)
    return _native.HeadNorms(queries, keys, norms.eps, norms.values)
