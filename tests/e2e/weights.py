"""The models that the cluster tests serve. Run as a module, it downloads them."""

from pathlib import Path

from huggingface_hub import snapshot_download

MODELS = {"small": "HuggingFaceTB/SmolLM2-135M-Instruct", "large": "HuggingFaceTB/SmolLM2-360M-Instruct"}


def download():
    """Each model's folder, by its short name."""
    files = ["*.json", "model.safetensors", "*.txt"]
    return {name: Path(snapshot_download(repo, allow_patterns=files)) for name, repo in MODELS.items()}


if __name__ == "__main__":
    for folder in download().values():
        print(folder)
