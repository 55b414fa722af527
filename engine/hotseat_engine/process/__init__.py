"""Prepares and runs models in other processes, since ending a process is the one sure way to get its memory back.

A server uses only these, and none of them may import torch:

- `launcher.Launcher` prepares a model or an adapter, and loads a model. Each such job runs in a new worker process.
- `client.EngineClient` is a loaded model: it generates, reports its statistics, and stops. Its `adapters` attribute
  loads each `adapters.AdapterFile` that the launcher has prepared.
- `environment.Environment` has the variables for a process that runs a model.

Behind them, `standby` is a fork server that has imported torch, and `worker` is what each of its children runs. The
server's process talks to a worker directly, sending `messages` over a `connection`.
"""
