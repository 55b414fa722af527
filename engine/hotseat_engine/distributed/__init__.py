"""How processes reach each other: `framing` for messages, `group` for tensors, and `torchrun` for other hosts.

Nothing here knows what a message means or what a model computes. `framing` may not import torch.
"""
