"""LoRA adapters and soft prompts, as PEFT saves them.

`read` has one fetched (`fetch`), checked (`options`) and put in the engine's terms (`convert`). The engine keeps the
outcome in `loaded`, under one of its `numbers`. Only `info` is for the HTTP process, since the others import torch.
"""
