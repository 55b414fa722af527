"""Everything that can be done, and can go wrong, before a model is loaded. It takes no GPU memory."""

import itertools
import logging
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading import generation_config
from hotseat_engine.loading.formats import open_checkpoint
from hotseat_engine.loading.model_config import read_config
from hotseat_engine.loading.model_files import ModelFiles
from hotseat_engine.loading.sources import hub
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.sources.download import FetchJob, FileFilter
from hotseat_engine.loading.sources.locate import check_folder, check_source, is_s3, local_folder
from hotseat_engine.loading.tokenizer import read_tokenizer
from hotseat_engine.loading.weights import CheckpointWeights
from hotseat_engine.spec.config import Dtype, ModelConfig
from hotseat_engine.spec.plan import Machine, Plan, choose_dtype, make_plan
from hotseat_engine.spec.prepared import OnProgress, Prepared, no_progress
from hotseat_engine.spec.stamps import unchanged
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

    def check(folder: Path) -> None:
        config = config_for(folder, model, engine)
        # A model that does not fit even in 16 bits is not worth downloading, and neither is one with a bad tokenizer.
        plan_for(config, "float16", model, engine, machine)
        if not wanted.is_complete(folder):
            read_tokenizer(open_checkpoint(tokenizer_folder or folder), model, config.pooling)
            generation_config.eos_tokens(open_checkpoint(folder))

    # A mistake in either source is found before the other is downloaded.
    for source in filter(None, (model.source, model.tokenizer)):
        check_source(source)
    wanted = FileFilter(pickles=model.allow_pickle, code=model.trust_remote_code)
    job = FetchJob(wanted, check, cache or WeightCache(), on_progress)
    tokenizer_folder = None
    if model.tokenizer and model.tokenizer != model.source:
        only_tokenizer = FetchJob(FileFilter(weights=False, code=wanted.code), cache=job.cache, report=on_progress)
        tokenizer_folder, _ = _fetch(model.tokenizer, None, None, only_tokenizer)
    folder, commit = _fetch(model.source, model.revision, commit, job)
    files = ModelFiles(folder, tokenizer_folder, model, on_progress)
    with unchanged(files.stamps):
        return _read(folder, commit, tokenizer_folder, files, model, engine, machine)


def _read(
    folder: Path,
    commit: str | None,
    tokenizer_folder: Path | None,
    files: ModelFiles,
    model: ModelSettings,
    engine: EngineSettings,
    machine: Machine,
) -> Prepared:
    checkpoint, weights = open_checkpoint(folder), CheckpointWeights(folder, config_for(folder, model, engine))
    config = weights.config
    plan = plan_for(config, weights.dtype, model, engine, machine)
    weights.check_shards(engine.tensor_parallel_size)
    if model.max_model_len is None and plan.max_model_len < config.max_positions:
        limits = (plan.max_model_len, config.max_positions)
        logger.warning("The KV cache limits the context to %d of the model's %d tokens.", *limits)
    tokenizer, tokens, eos = read_tokenizer(open_checkpoint(tokenizer_folder or folder), model, config.pooling)
    eos = frozenset(token for token in eos | generation_config.eos_tokens(checkpoint) if 0 <= token < config.vocab_size)
    sampled = (tokens | eos) - generation_config.suppressed_tokens(checkpoint)
    return Prepared(
        folder=str(folder),
        commit=commit,
        file_stamps=files.stamps,
        weight_files=list(map(str, weights.files)),
        engine_files=files.read_by_engine(config.native),
        config=config,
        tokenizer=tokenizer,
        eos_tokens=eos,
        plan=plan,
        sampling_defaults=generation_config.sampling_defaults(checkpoint, config.vocab_size, eos),
        bad_words=generation_config.bad_words(checkpoint, config.vocab_size),
        unsupported_defaults=generation_config.unsupported_options(checkpoint),
        never_sampled=_gaps(sampled, config.vocab_size),
    )


def _gaps(tokens: Iterable[int], vocab_size: int) -> list[tuple[int, int]]:
    """The start and the stop of each run of ids that are not among the tokens."""
    edges = [-1, *sorted(token for token in tokens if token < vocab_size), vocab_size]
    return [(last + 1, following) for last, following in itertools.pairwise(edges) if last + 1 < following]


def config_for(folder: Path, model: ModelSettings, engine: EngineSettings) -> ModelConfig:
    """From the folder's small files. Raises ModelError unless the model is supported with these settings."""
    config = replace(read_config(folder, model.trust_remote_code), allow_pickle=model.allow_pickle)
    if config.quantization and model.quantization != "none":
        problem = f"The checkpoint is already quantized ({config.quantization.method}). Unset model.quantization."
        raise ModelError("BadConfig", problem)
    for setting, is_set in (
        ("model.quantization", model.quantization != "none"),
        ("engine.tensorParallelSize", engine.tensor_parallel_size > 1),
        ("engine.pipelineParallelSize", engine.pipeline_parallel_size > 1),
    ):
        if is_set and not config.native:
            problem = f"{setting} is for the native families, and {config.family} is not one."
            raise ModelError("UnsupportedModel", problem)
    return config


def plan_for(
    config: ModelConfig, stored: Dtype, model: ModelSettings, engine: EngineSettings, machine: Machine
) -> Plan:
    dtype = choose_dtype(model.dtype, stored, machine, is_encoder=not config.causal)
    return make_plan(config, dtype, model.max_model_len, engine, machine, model.quantization == "int8")


def fetch_remote(source: str, revision: str | None, commit: str | None, job: FetchJob) -> tuple[Path, str]:
    """Downloads a source that is no local folder, and gives its folder and its commit."""
    if is_s3(source):
        from hotseat_engine.loading.sources import s3  # boto3 takes a while to import

        return s3.fetch(source, commit, job)
    return hub.fetch(source, commit or revision, job)


def _fetch(source: str, revision: str | None, commit: str | None, job: FetchJob) -> tuple[Path, str | None]:
    folder, commit = (local, None) if (local := local_folder(source)) else fetch_remote(source, revision, commit, job)
    check_folder(folder, job.wanted.weights)
    return folder, commit
