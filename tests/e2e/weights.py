"""The models that the cluster tests serve. Run as a module, it downloads them."""

from pathlib import Path

from huggingface_hub import snapshot_download

MODELS = {"small": "HuggingFaceTB/SmolLM2-135M-Instruct", "large": "HuggingFaceTB/SmolLM2-360M-Instruct"}


def download():
    """Each model's folder, by its short name."""
    files = ["*.json", "model.safetensors", "*.txt"]
    return {name: Path(snapshot_download(repo, allow_patterns=files)) for name, repo in MODELS.items()}


def write_tiny_ones(folder):
    """Random models that load at once, thirteen Llamas and a Qwen3.5, and an adapter for the small model."""
    from tests.support.adapters import write_lora
    from tests.support.hybrids import QWEN3_5
    from tests.support.models import write_tiny

    models = {f"tiny-{name}": write_tiny(folder / name, seed=seed) for seed, name in enumerate("abcdefghijklm")}
    models["hybrid"] = QWEN3_5.write(folder / "hybrid").folder
    return models | {"adapter": write_lora(folder / "adapter", download()["small"], rank=16, size=0.2)}


if __name__ == "__main__":
    for folder in download().values():
        print(folder)
