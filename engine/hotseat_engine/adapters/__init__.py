"""LoRA adapters and soft prompts, as PEFT saves them.

`read` fetches one (`fetch`), checks its `options` and converts its tensors (`convert`). The engine numbers it in the
`registry`, and each rank keeps it in `loaded`. The HTTP process may import only `info`, which needs no torch.
"""
