"""Reads a checkpoint's tokenizer and chat templates, and makes plain data of them.

A tokenizer.json is used as it is. `transformers` would rebuild it from the defaults of a class, which gives other ids.
"""

import inspect
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

from hotseat_engine.api.errors import ModelError, UntrustedCodeError, one_line
from hotseat_engine.loading import tiktoken_files, tokenizer_options
from hotseat_engine.loading.formats.base import Fields
from hotseat_engine.loading.formats.checkpoint import Checkpoint
from hotseat_engine.spec.pooling import Pooling
from hotseat_engine.tokenization.pair_template import PairTemplate, read_pair_template
from hotseat_engine.tokenization.tokenizer import VOCABULARY_FILES, TokenizerData, explain_template_error, render_chat
from hotseat_spec.settings import NO_CHAT_TEMPLATE, ModelSettings

logger = logging.getLogger(__name__)

# The prompt that Qwen3's rerankers were trained with. Their first checkpoints have a chat model's template instead.
_QWEN3_PAIR_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
    "{{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


def read_tokenizer(
    checkpoint: Checkpoint, model: ModelSettings, pooling: Pooling | None
) -> tuple[TokenizerData, frozenset[int], frozenset[int]]:
    """The tokenizer, the ids of all its tokens, and its own EOS token if it has one."""
    with _blaming(checkpoint.tokenizer_folder()):
        settings = tokenizer_options.read_settings(checkpoint)
        has_template = pooling is None or pooling.has_pair_template
        templates = {} if model.chat_template or not has_template else _own_templates(checkpoint, settings)
        backend, special = _read_pipeline(checkpoint, settings, model.trust_remote_code)
        tokenizer_options.add_tokens(backend, settings, special, templates.values())
        if settings.get("add_eos_token") is True and not pooling:
            # Fine-tunes keep this from their training. After an EOS token, a model would not continue the prompt.
            logger.warning("add_eos_token in tokenizer_config.json is ignored, since the model generates text.")
            del settings["add_eos_token"]
        tokenizer_options.apply_options(backend, settings, special)
    if pooling and pooling.lower_case:
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    if pooling and not pooling.has_pair_template:
        # A text that starts by spelling the BOS token is given no special tokens, so it would lose its closing one too.
        special.pop("bos_token", None)
    template = _read_template(model.chat_template) if model.chat_template else templates.get("default")
    eos = backend.token_to_id(special["eos_token"]) if "eos_token" in special else None
    data = TokenizerData(backend.to_str(), template, special, templates.get("tool_use"))
    if pooling and pooling.has_pair_template:
        data = TokenizerData(data.definition, None, special, pair_template=_pair_template(data, backend, model))
    return data, frozenset(backend.get_vocab().values()), frozenset(() if eos is None else (eos,))


def _pair_template(data: TokenizerData, backend: Tokenizer, model: ModelSettings) -> PairTemplate:
    def read(template: str) -> PairTemplate | None:
        given = replace(data, chat_template=template)
        return read_pair_template(lambda pair: render_chat(given, pair, add_generation_prompt=False), backend)

    fault = "does not show one message with the role query and one with the role document"
    try:
        if data.chat_template and (found := read(data.chat_template)):
            return found
    except Exception as error:  # A template is a program, and can raise anything.
        fault = f"fails on a query and a document ({explain_template_error(error)})"
    is_qwen3 = all(backend.token_to_id(token) is not None for token in ("<|im_start|>", "<think>"))
    if is_qwen3 and not model.chat_template and (found := read(_QWEN3_PAIR_TEMPLATE)):
        return found
    advice = "Set model.chatTemplate to the prompt that the model was trained with."
    raise ModelError("BadTokenizer", f"The reranker's chat template {fault}. {advice}")


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # tokenizers raises bare exceptions
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else one_line(error)
        raise ModelError("BadTokenizer", f"The tokenizer in {path} cannot be loaded: {cause}.") from None


def _read_pipeline(checkpoint: Checkpoint, settings: Fields, trusts_code: bool) -> tuple[Tokenizer, dict[str, str]]:
    """The pipeline, and its special tokens by their names."""
    file = checkpoint.path / next(filter(checkpoint.has_file, VOCABULARY_FILES))
    named, code = tokenizer_options.named_tokens(settings), settings.get("auto_map")
    is_kimi = tiktoken_files.KIMI_CLASS in str(code)
    if code and trusts_code and not is_kimi and file.name != "tiktoken.model":
        return _from_transformers(AutoTokenizer, checkpoint, trust_remote_code=True)
    if file.name == "tokenizer.json":
        if settings.get("fix_mistral_regex"):
            # This class keeps the file's pipeline, and has the pattern that replaces a wrong one of Mistral's.
            return _from_transformers(PreTrainedTokenizerFast, checkpoint)
        with _blaming(file):
            backend = Tokenizer.from_file(str(file))
        return backend, _tokens_of_class(checkpoint, backend, settings) | named
    if file.name == "tekken.json":
        with _blaming(file):
            return tiktoken_files.read_tekken(file), tiktoken_files.TEKKEN_SPECIAL_TOKENS | named
    if file.name == "tiktoken.model":
        if is_kimi:
            declared = tokenizer_options.declared_tokens(settings)
            with _blaming(file):
                return tiktoken_files.read_kimi(file, declared), named
        advice = "Set model.tokenizer to a source that has it as a tokenizer.json."
        raise ModelError("BadTokenizer", f"{file} does not say how to split a text, and is not Kimi's. {advice}")
    if file.name == "vocab.json" and not code and not any(map(checkpoint.has_file, ("merges.txt", "vocab.txt"))):
        raise ValueError("it has a vocab.json, but no merges.txt")
    try:
        return _from_transformers(AutoTokenizer, checkpoint, trust_remote_code=False)
    except Exception:
        if code:
            problem = f"The tokenizer in {checkpoint.path} is Python code. If you trust it, set model.trustRemoteCode."
            raise UntrustedCodeError("BadTokenizer", problem) from None
        raise


def _from_transformers(maker: Any, checkpoint: Checkpoint, **options: bool) -> tuple[Tokenizer, dict[str, str]]:
    loaded = maker.from_pretrained(checkpoint.path, local_files_only=True, **options)
    return loaded.backend_tokenizer, tokenizer_options.named_tokens(loaded.special_tokens_map)


def _tokens_of_class(checkpoint: Checkpoint, backend: Tokenizer, settings: Fields) -> dict[str, str]:
    """Older tokenizers, such as GPT-2's, leave their special tokens to the defaults of a class of `transformers`."""
    name = settings.get("tokenizer_class")
    name = name or TOKENIZER_MAPPING_NAMES.get(checkpoint.settings("config.json").get("model_type", ""))
    maker = name and tokenizer_class_from_name(name.removesuffix("Fast"))
    parameters = inspect.signature(maker.__init__).parameters.values() if maker else ()
    defaults = {each.name: each.default for each in parameters if each.name not in settings}
    named = tokenizer_options.named_tokens(defaults)
    return {name: token for name, token in named.items() if backend.token_to_id(token) is not None}


def _own_templates(checkpoint: Checkpoint, settings: Fields) -> dict[str, str]:
    """By their names. A file of Jinja wins over the settings, and those over a multimodal processor's file."""
    names = {name: f"additional_chat_templates/{name}.jinja" for name in ("default", "tool_use")}
    files = [*names.items(), ("default", "chat_template.jinja")]
    read = {name: (checkpoint.path / file).read_text("utf-8-sig") for name, file in files if checkpoint.has_file(file)}
    if "default" in read:
        return read
    given = settings.get("chat_template") or checkpoint.settings("chat_template.json").get("chat_template") or {}
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    templates = given if isinstance(given, dict) else {"default": given}
    if not all(isinstance(template, str) for template in templates.values()):
        raise ValueError("its chat_template is not a text")
    return templates | read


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
