"""A Llama with random weights, and a tokenizer that has a word for every token."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

LLAMA_3_8B = {
    **{"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192, "rope_theta": 500_000},
}
TINY = LLAMA_3_8B | {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}


def write_checkpoint(folder: Path, shape: dict[str, int], device: torch.device) -> None:
    """Writes a file for each layer, so that the host never holds more than one layer."""
    config = transformers.LlamaConfig(**shape, architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in transformers.LlamaForCausalLM(config).named_parameters()}
    files = {name: f"{name.split('.')[2] if 'layers' in name else name}.safetensors" for name in shapes}
    torch.manual_seed(0)
    for file in dict.fromkeys(files.values()):
        tensors = {
            name: (torch.randn(shape, device=device) * 0.02 + (len(shape) == 1)).bfloat16().cpu()
            for name, shape in shapes.items()
            if files[name] == file
        }
        save_file(tensors, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(config.vocab_size)}, "w0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
