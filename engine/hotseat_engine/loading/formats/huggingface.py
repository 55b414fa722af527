"""A folder as `transformers` saves it: config.json, the tokenizer's files, and safetensors or pickles."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.formats.checkpoint import Checkpoint, StoredTensor, read_json
from hotseat_engine.loading.formats.names import standard_name
from hotseat_engine.loading.formats.tensor_files import read_tensors
from hotseat_engine.loading.placeholders import is_present
from hotseat_engine.tokenization.tokenizer import VOCABULARY_FILES

# Each is the name of a single file, and that of the index of several.
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
TOKENIZER_SETTINGS = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
    *("additional_chat_templates/default.jinja", "additional_chat_templates/tool_use.jinja"),
)
_TOKENIZER_FILES = (*VOCABULARY_FILES, *TOKENIZER_SETTINGS)


class HuggingFaceFolder(Checkpoint):
    @property
    def config_file(self) -> Path:
        return self.path / "config.json"

    def config(self) -> dict[str, Any]:
        return read_json(self.config_file)

    def has_file(self, name: str) -> bool:
        return is_present(self.path / name, "BadTokenizer" if name in _TOKENIZER_FILES else "BadConfig")

    def tokenizer_folder(self) -> Path:
        # With none of these files, transformers makes up a tokenizer that has no words.
        if not any(map(self.has_file, VOCABULARY_FILES)):
            advice = "model.tokenizer can name a source that has one."
            raise ModelError("BadTokenizer", f"{self.path} has no {', no '.join(VOCABULARY_FILES)}. {advice}")
        return self.path

    def weight_files(self, allow_pickle: bool) -> list[Path]:
        present = {name for name in SAFETENSORS + PICKLES if (self.path / name).exists()}
        # A broken link is the cause only if no other copy of the weights can be used.
        if present.isdisjoint(usable := SAFETENSORS + PICKLES if allow_pickle else SAFETENSORS):
            for name in usable:
                is_present(self.path / name, "BadWeights")
        return [self.path / name for name in weight_file_names(self.path, present, self.path, allow_pickle)]

    def tensors(self, allow_pickle: bool) -> list[tuple[str, StoredTensor]]:
        files = self.weight_files(allow_pickle)
        return [(standard_name(tensor.name), tensor) for file in files for tensor in read_tensors(file)]


def weight_file_names(source: object, present: Container[str], folder: Path, allow_pickle: bool) -> list[str]:
    """The files that hold the weights, of those that are `present` at the source. Any index must be in `folder`."""
    for single, index in (SAFETENSORS, PICKLES):
        if single not in present and index not in present:
            continue
        names = [single] if single in present else _shard_names(folder / index)
        if not allow_pickle and not all(name.endswith(".safetensors") for name in names):
            advice = "If you trust it, set model.allowPickle or --allow-pickle."
            raise ModelError("BadWeights", f"{source} has only pickled weights, and no safetensors. {advice}")
        return names
    raise ModelError("BadWeights", f"{source} has no {' or '.join(SAFETENSORS)}, and no {PICKLES[0]}.")


def _shard_names(index: Path) -> list[str]:
    is_present(index, "BadWeights")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ModelError("BadWeights", f"{index} has no weight_map from tensors to files.")
    return sorted(set(weight_map.values()))
