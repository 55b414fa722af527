"""Moves a rank's tensors out of its device's memory, and back.

`state` holds all that a rank has parked. `weights` and `cache` choose the bytes, and `copies` keeps them on the host.
"""
