"""The operations that a decoder is made of, behind one interface with three back ends.

`interface` states what each operation does, `reference` is its executable definition, and `select` picks a back end.
Kernels know no architecture. Importing this package itself does not import torch.
"""

BLOCK_SIZE = 16
"""Tokens in one block of the KV cache: two AVX2 vectors, and the smallest tile that tensor cores multiply."""

INT8_GROUP = 64
"""Inputs of an int8 matrix that share a scale."""

MAX_RANK = 512
"""Of a low-rank update."""
