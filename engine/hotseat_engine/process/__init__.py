"""Prepares and runs models in other processes, since ending a process is the one sure way to get its memory back.

The caller has a `launcher`, which keeps a `standby` process that has imported torch. The standby forks a `worker` for
each job, and the caller talks to it directly, in `messages`. The caller's side does not import torch.
"""
