"""Describes a model and what it needs of a machine. It may not import torch, or touch a device.

A `ModelConfig` is a list of `layers`, whose parts declare their `weights` and their `state`. `sharding` and `plan` read
those declarations, and know no kind of layer.
"""
