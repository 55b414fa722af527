"""Has `transformers` load a checkpoint's tokenizer and chat template, and makes plain data of them."""

from pathlib import Path

import jinja2
from tokenizers import normalizers
from transformers import AutoTokenizer

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.models.files import read_json
from hotseat_engine.spec.config import Pooling
from hotseat_engine.tokenization.tokenizer import VOCABULARY_FILES, TokenizerData, render_chat
from hotseat_spec.settings import ModelSettings


def read_tokenizer(folder: Path, model: ModelSettings, pooling: Pooling | None) -> tuple[TokenizerData, frozenset[int]]:
    """With the tokenizer's own EOS, if it has one."""
    # With none of these, transformers makes up a tokenizer that has no words.
    if not any((folder / name).exists() for name in VOCABULARY_FILES):
        advice = "model.tokenizer can name a source that has one."
        raise ModelError("BadTokenizer", f"{folder} has no {', no '.join(VOCABULARY_FILES)}. {advice}")
    try:
        loaded = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=_runs_code(folder, model)
        )
        backend = loaded.backend_tokenizer
    except Exception as error:  # tokenizers raises bare exceptions
        problem = f"The tokenizer in {folder} cannot be loaded: {one_line(error)}."
        if "trust_remote_code" in str(error):
            problem = f"The tokenizer in {folder} is Python code. If you trust it, set model.trustRemoteCode."
        raise ModelError("BadTokenizer", problem) from None
    # A tokenizer saved after training may still cut or pad every text.
    backend.no_truncation()
    backend.no_padding()
    if pooling and pooling.lower_case:
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    special = {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)}
    if pooling:
        # Else a text that starts by spelling it would lose the token that ends every text too.
        special.pop("bos_token", None)
    own = loaded.chat_template if isinstance(loaded.chat_template, dict) else {"default": loaded.chat_template}
    data = TokenizerData(
        backend.to_str(),
        _read_template(model.chat_template) if model.chat_template else None if pooling else own.get("default"),
        special,
        None if model.chat_template else own.get("tool_use"),
    )
    if data.chat_template is not None:
        _check_template(data)
    return data, frozenset(() if loaded.eos_token_id is None else (loaded.eos_token_id,))


def _runs_code(folder: Path, model: ModelSettings) -> bool:
    """Leave to run code would also import a model's, which is slow and which a native family has no use for."""
    settings = folder / "tokenizer_config.json"
    return model.trust_remote_code and settings.exists() and "auto_map" in read_json(settings)


def _read_template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        problem = f"model.chatTemplate is no Jinja template, and no file that can be read: {one_line(error)}."
        raise ModelError("BadTokenizer", problem) from None


def _check_template(data: TokenizerData) -> None:
    try:
        render_chat(data, [{"role": "user", "content": "Hello"}])
    except jinja2.TemplateSyntaxError as error:
        raise ModelError("BadTokenizer", f"The chat template is not valid: line {error.lineno}: {error}.") from None
    except Exception:  # it may want other messages than these, such as a system prompt
        return
