"""The operations that a decoder is made of, behind one interface with three back ends.

`interface` states what each operation does, `reference` is its executable definition, and `select` picks a back end.
Kernels know no architecture, and `cpu` and `triton` may not import each other. This module itself imports no torch.
"""

BLOCK_SIZE = 16
"""Tokens in one block of the KV cache: two AVX2 vectors, and the smallest tile that tensor cores multiply."""

INT8_GROUP = 64
"""The group size of Hotseat's own int8 quantization: how many inputs of a matrix share a scale."""

MAX_RANK = 512
"""The highest rank that a LoRA update may have."""
