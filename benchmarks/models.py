"""The models that are measured, for Hotseat and as GGUF for llama.cpp. What is made is kept under build/."""

import json
import shutil
import subprocess
from pathlib import Path

from huggingface_hub import snapshot_download

SOURCES = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1B": "random weights",
}
_FOLDER = Path(__file__).parents[1] / "build/benchmarks"
# This differs from SmolLM2 in every size but the vocabulary's, to show up anything that is tuned to one shape.
_RANDOM_SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
# The text model of Qwen3.5-0.8B. Three of every four layers are gated delta rules.
_QWEN3_5_SHAPE = {
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


def checkpoint(name: str) -> Path:
    if name != "1B":
        return Path(snapshot_download(SOURCES[name], allow_patterns=["*.json", "model.safetensors"]))
    folder = _FOLDER / name
    if not (folder / "tokenizer.json").exists():
        import torch
        import transformers

        small = checkpoint("135M")
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(small, **_RANDOM_SHAPE, initializer_range=0.02)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for file in ("tokenizer_config.json", "tokenizer.json"):
            shutil.copyfile(small / file, folder / file)
    return folder


def random_qwen3_5(name: str, changes: dict[str, object]) -> Path:
    """In the shape of Qwen3.5-0.8B but for `changes`, with a tokenizer that has a word for every token."""
    folder = _FOLDER / f"qwen3.5-{name}"
    if not (folder / "tokenizer.json").exists():
        import tokenizers
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model("qwen3_5_text", **_QWEN3_5_SHAPE | changes)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        words = tokenizers.models.WordLevel({f"w{token}": token for token in range(config.vocab_size)}, "w0")
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return folder


def gguf(name: str, form: str, llama_server: Path) -> Path:
    """`form` is F16 or one that llama-quantize makes from it."""
    path = _FOLDER / f"{name}-{form}.gguf"
    if not path.exists():
        _FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".part")
        if form == "F16":
            _write_gguf(checkpoint(name), partial)
        else:
            command = [llama_server.with_name("llama-quantize"), gguf(name, "F16", llama_server), partial, form]
            subprocess.run(command, check=True, capture_output=True)
        partial.rename(path)
    return path


def _write_gguf(folder: Path, path: Path) -> None:
    """For a Llama with SmolLM2's tokenizer."""
    import gguf as formats
    import torch
    import transformers
    from safetensors.torch import load_file

    config = transformers.AutoConfig.from_pretrained(folder)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    writer = formats.GGUFWriter(path, "llama")
    writer.add_file_type(formats.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    kinds = formats.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([kinds.CONTROL if at in special else kinds.NORMAL for at in range(len(vocabulary))])
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)

    names = formats.get_tensor_name_map(formats.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, stored in load_file(folder / "model.safetensors").items():
        weight = stored.to(torch.float32 if stored.ndim == 1 else torch.float16)
        if count := heads.get(name.split(".")[-2]):
            # transformers rotates a head's two halves, and llama.cpp its neighbouring pairs.
            weight = weight.view(count, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
