"""Has `transformers` load a checkpoint's tokenizer and chat template, and makes plain data of them."""

import os
from pathlib import Path

from tokenizers import normalizers
from transformers import AutoTokenizer

from hotseat_engine.api.errors import ModelError, UntrustedCodeError, one_line
from hotseat_engine.loading.formats.checkpoint import Checkpoint
from hotseat_engine.spec.config import Pooling
from hotseat_engine.tokenization.tokenizer import TokenizerData
from hotseat_spec.settings import NO_CHAT_TEMPLATE, ModelSettings


def read_tokenizer(
    checkpoint: Checkpoint, model: ModelSettings, pooling: Pooling | None
) -> tuple[TokenizerData, frozenset[int]]:
    """The tokenizer, and its own EOS token if it has one."""
    folder, has_code = checkpoint.tokenizer_folder(), False
    try:
        has_code = "auto_map" in checkpoint.settings("tokenizer_config.json")
        # trust_remote_code is passed on only if the tokenizer needs it, since it would import the model's code too.
        runs_code = model.trust_remote_code and has_code
        loaded = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=runs_code)
        backend = loaded.backend_tokenizer
    except Exception as error:  # tokenizers raises bare exceptions
        if has_code and not model.trust_remote_code:
            problem = f"The tokenizer in {folder} is Python code. If you trust it, set model.trustRemoteCode."
            raise UntrustedCodeError("BadTokenizer", problem) from None
        raise ModelError("BadTokenizer", f"The tokenizer in {folder} cannot be loaded: {one_line(error)}.") from None
    # A tokenizer saved after training may still cut or pad every text.
    backend.no_truncation()
    backend.no_padding()
    if pooling and pooling.lower_case:
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    special = {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)}
    if pooling:
        # A text that starts by spelling the BOS token is given no special tokens, so it would lose its closing one too.
        special.pop("bos_token", None)
    own = loaded.chat_template if isinstance(loaded.chat_template, dict) else {"default": loaded.chat_template}
    data = TokenizerData(
        backend.to_str(),
        _read_template(model.chat_template) if model.chat_template else None if pooling else own.get("default"),
        special,
        None if model.chat_template else own.get("tool_use"),
    )
    return data, frozenset(() if loaded.eos_token_id is None else (loaded.eos_token_id,))


def template_file(setting: str | None) -> Path | None:
    """The file that model.chatTemplate names, unless it is a template itself."""
    if setting is None or setting == NO_CHAT_TEMPLATE or "{{" in setting or "{%" in setting:
        return None
    return Path(os.path.expanduser(setting))  # noqa: PTH111 (Path.expanduser raises for a user that does not exist)


def _read_template(setting: str) -> str | None:
    if (file := template_file(setting)) is None:
        return None if setting == NO_CHAT_TEMPLATE else setting
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        problem = f"model.chatTemplate is no Jinja template, and no file that can be read: {one_line(error)}."
        raise ModelError("BadTokenizer", problem) from None
