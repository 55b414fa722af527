"""The C++ back end: 16-bit weights in packed panels, float32 arithmetic, and its own threads.

Each output has one summation order, so a token's result does not depend on what else is in the batch.
The C++ is in kernels/csrc.
"""
