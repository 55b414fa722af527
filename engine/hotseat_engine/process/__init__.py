"""Prepares and runs models in other processes, since ending a process is the one sure way to get its memory back.

A server uses the `launcher`, which has the `standby` fork a `worker` for each job, and the `client` of a loaded model.
Those two may not import torch. They talk to a worker directly, sending `messages` over a `connection`, whose
`watchdog` ends a worker that makes no progress.
"""
