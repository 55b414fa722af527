"""Random adapters in PEFT's format. Importing `peft` takes seconds, so only tests of the maths have it write them."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file


def write_adapter(folder: Path, tensors, **options):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"task_type": "CAUSAL_LM"} | options))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def write_lora(folder: Path, base: Path, seed=0, rank=4, size=0.3, change=lambda tensors: tensors, **options):
    """On every linear layer of a Llama but its head."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    with safe_open(base / "model.safetensors", "pt") as weights:
        for name in sorted(name for name in weights.keys() if name.endswith("_proj.weight")):  # noqa: SIM118
            outputs, inputs = weights.get_slice(name).get_shape()
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(rank, inputs, generator=generator) * size
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank, generator=generator) * size
    fields = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "bias": "none", "target_modules": "all-linear"}
    return write_adapter(folder, change(tensors), **fields | options)


def write_soft_prompt(folder: Path, tokens=20, width=48):
    tensors = {"prompt_embeddings": torch.randn(tokens, width, generator=torch.Generator().manual_seed(0))}
    return write_adapter(folder, tensors, peft_type="PROMPT_TUNING", num_virtual_tokens=tokens)
