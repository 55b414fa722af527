"""Triton kernels for NVIDIA GPUs, one to a module beside the function that launches it. `backend` binds them."""
