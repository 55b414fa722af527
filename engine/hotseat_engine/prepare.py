"""Everything that can be done, and can go wrong, before a model is loaded. It takes no GPU memory."""

import logging
from pathlib import Path

import jinja2
from transformers import AutoTokenizer

from hotseat_engine import generation_config
from hotseat_engine.errors import ModelError, one_line
from hotseat_engine.models.checkpoint import Checkpoint
from hotseat_engine.models.config import DecoderConfig, Dtype
from hotseat_engine.models.families import read_config
from hotseat_engine.plan import Machine, Plan, choose_dtype, make_plan
from hotseat_engine.prepared import OnProgress, Prepared, no_progress, stamp
from hotseat_engine.sources import hub
from hotseat_engine.sources.cache import WeightCache
from hotseat_engine.sources.locate import check_folder, is_s3, local_folder
from hotseat_engine.tokenizer import TokenizerData, render_chat
from hotseat_spec.settings import EngineSettings, ModelSettings

logger = logging.getLogger(__name__)


def prepare(
    model: ModelSettings,
    engine: EngineSettings,
    machine: Machine,
    on_progress: OnProgress = no_progress,
    cache: WeightCache | None = None,
    commit: str | None = None,
) -> Prepared:
    """Fetches the files and checks the config, the weights' headers, the tokenizer and the fit. Raises ModelError.

    `commit` is what an earlier call for the same source resolved it to.
    """

    def plan_for(config: DecoderConfig, stored: Dtype) -> Plan:
        dtype = choose_dtype(model.dtype, stored, machine)
        return make_plan(config, dtype, model.max_model_len, engine, machine, model.quantization == "int8")

    def check(folder: Path) -> None:
        # What does not fit even in 16 bits is not worth downloading.
        plan_for(read_config(folder), "float16")

    cache = cache or WeightCache()
    if folder := local_folder(model.source):
        commit = None
    elif is_s3(model.source):
        from hotseat_engine.sources import s3  # boto3 takes a while to import

        folder, commit = s3.fetch(model.source, commit, cache, check, on_progress)
    else:
        folder, commit = hub.fetch(model.source, commit or model.revision, cache, check, on_progress)
    check_folder(folder)
    checkpoint = Checkpoint(folder, read_config(folder))
    config = checkpoint.config
    plan = plan_for(config, checkpoint.dtype)
    if model.max_model_len is None and plan.max_model_len < config.max_positions:
        limits = (plan.max_model_len, config.max_positions)
        logger.warning("The KV cache limits the context to %d of the model's %d tokens.", *limits)
    tokenizer, eos = _read_tokenizer(folder, model.chat_template)
    return Prepared(
        folder=str(folder),
        commit=commit,
        file_stamps={str(file): stamp(file) for file in checkpoint.files},
        config=config,
        tokenizer=tokenizer,
        eos_tokens=frozenset(
            token for token in generation_config.eos_tokens(folder) | eos if 0 <= token < config.vocab_size
        ),
        plan=plan,
        sampling_defaults=generation_config.sampling_defaults(folder),
        bad_words=generation_config.bad_words(folder, config.vocab_size),
    )


def _read_tokenizer(folder: Path, chat_template: str | None) -> tuple[TokenizerData, frozenset[int]]:
    # With none of these, transformers makes up a tokenizer that has no words.
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise ModelError("BadTokenizer", f"{folder} has no tokenizer.json, tokenizer.model or vocab.json.")
    try:
        loaded = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        backend = loaded.backend_tokenizer
    except Exception as error:  # tokenizers raises bare exceptions
        raise ModelError("BadTokenizer", f"The tokenizer in {folder} cannot be loaded: {one_line(error)}.") from None
    # A tokenizer saved after training may still cut or pad every text.
    backend.no_truncation()
    backend.no_padding()
    own = loaded.chat_template if isinstance(loaded.chat_template, dict) else {"default": loaded.chat_template}
    data = TokenizerData(
        backend.to_str(),
        _read_template(chat_template) if chat_template else own.get("default"),
        {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)},
        None if chat_template else own.get("tool_use"),
    )
    if data.chat_template is not None:
        _check_template(data)
    return data, frozenset(() if loaded.eos_token_id is None else (loaded.eos_token_id,))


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
