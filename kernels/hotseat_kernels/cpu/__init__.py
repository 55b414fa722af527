"""The C++ back end: weights packed in panels of 16 outputs, float32 arithmetic, and its own threads.

Each output has one summation order, so a token's result does not depend on what else is in the batch.
The C++ is in kernels/csrc.
"""
