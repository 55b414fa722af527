"""Prepares a model from its small files and its weights' headers, with no download of weights and no device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hotseat_engine.adapters.convert import convert
from hotseat_engine.adapters.fetch import adapter_job, fetch_adapter, weights_file
from hotseat_engine.adapters.options import LoraOptions, read_options
from hotseat_engine.adapters.read import check_takes_adapters
from hotseat_engine.adapters.size import loaded_bytes
from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.chat_template import with_template_tried
from hotseat_engine.loading.formats import open_checkpoint
from hotseat_engine.loading.formats.tensor_files import read_tensors
from hotseat_engine.loading.prepare import config_for, plan_for, prepare
from hotseat_engine.loading.sources import hub
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.sources.download import FetchJob, FileFilter
from hotseat_engine.loading.sources.locate import is_s3, local_folder
from hotseat_engine.spec.config import Dtype, ModelConfig
from hotseat_engine.spec.plan import Machine, Plan, make_room_for_adapters
from hotseat_engine.spec.prepared import Prepared
from hotseat_engine.spec.shared_plan import for_shared_device
from hotseat_spec.settings import AdapterSettings, EngineSettings, ModelSettings

_UNLIMITED_BYTES = 2**60


@dataclass(frozen=True)
class Preview:
    """A model that is supported with these settings, given enough memory."""

    model: ModelSettings
    engine: EngineSettings
    config: ModelConfig
    dtype: Dtype
    commit: str | None
    prepared: Prepared | None
    """None if the weights are pickles that were not downloaded. Then only the config has been read."""
    adapter_bytes: int = 0
    shares_device: bool = False

    def plan(self, machine: Machine) -> Plan:
        """The server's plan on that machine. Raises ModelError if it would not fit."""
        plan = plan_for(self.config, self.dtype, self.model, self.engine, machine)
        plan = for_shared_device(plan, self.engine) if self.shares_device else plan
        return make_room_for_adapters(plan, self.adapter_bytes)


def machine_for(engine: EngineSettings, gpu_bytes: int | None, memory_bytes: int | None = None) -> Machine:
    """It has a GPU of this size for each rank, or none. With no `memory_bytes`, the host's memory has no limit."""
    ranks = engine.tensor_parallel_size * engine.pipeline_parallel_size
    return Machine(memory_bytes or _UNLIMITED_BYTES, 1, gpu_bytes, gpus=ranks)


def ample_machine(engine: EngineSettings, on_gpu: bool) -> Machine:
    return machine_for(engine, _UNLIMITED_BYTES if on_gpu else None)


class Outlines:
    """Keeps outlines of sources in a scratch folder, which must outlast the previews that are made from them."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._made: dict[tuple[str, str | None, FileFilter], tuple[Path, str]] = {}
        self._sources: dict[Path, str] = {}

    def preview(self, model: ModelSettings, engine: EngineSettings, on_gpu: bool) -> Preview:
        """Raises the ModelError that a server with any amount of memory would."""
        wanted = FileFilter(pickles=model.allow_pickle, code=model.trust_remote_code)
        job = FetchJob(wanted, lambda folder: config_for(folder, model, engine))
        with self._naming_sources():
            folder, commit = self._outline(model.source, model.revision, job)
            if commit and not all(map(_has_header, open_checkpoint(folder).weight_files(model.allow_pickle))):
                config = config_for(folder, model, engine)
                plan = plan_for(config, _stated_dtype(folder), model, engine, ample_machine(engine, on_gpu))
                return Preview(model, engine, config, plan.dtype, commit, None)
            tokenizer = None
            if model.tokenizer and model.tokenizer != model.source:
                only_tokenizer = FetchJob(FileFilter(weights=False, code=wanted.code))
                tokenizer = str(self._outline(model.tokenizer, None, only_tokenizer)[0])
            here = model.model_copy(update={"source": str(folder), "tokenizer": tokenizer})
            prepared = with_template_tried(prepare(here, engine, ample_machine(engine, on_gpu)), model)
        return Preview(model, engine, prepared.config, prepared.plan.dtype, commit, prepared)

    def check_adapter(self, adapter: AdapterSettings, prepared: Prepared, allow_pickle: bool) -> int | None:
        """The adapter's bytes on a rank, or None for a remote pickle. Raises ModelError unless it suits the model."""
        check_takes_adapters(prepared)
        job = adapter_job(allow_pickle, WeightCache())
        with self._naming_sources():
            if local_folder(adapter.source) or (is_s3(adapter.source) and adapter.revision):
                folder, commit = fetch_adapter(adapter, None, job)
            else:
                folder, commit = self._outline(adapter.source, adapter.revision, job)
            options, file = read_options(folder), weights_file(folder, allow_pickle)
            if commit and not _has_header(file):
                return None
            # A LoRA's copy of the embeddings is skipped, since checking it needs values, which outlines lack.
            skipped = prepared.config.embedding().shape if isinstance(options, LoraOptions) else None
            tensors = convert([tensor for tensor in read_tensors(file) if tensor.shape != skipped], options, prepared)
        return loaded_bytes(tensors, prepared)

    def _outline(self, source: str, revision: str | None, job: FetchJob) -> tuple[Path, str | None]:
        if folder := local_folder(source):
            return folder, None
        if (key := (source, revision, job.wanted)) not in self._made:
            folder = self._scratch / f"{len(self._sources)}.outline"
            self._sources[folder] = source
            if is_s3(source):
                from hotseat_engine.loading.sources import s3  # boto3 takes a while to import

                self._made[key] = folder, s3.outline(source, folder, job)
            else:
                self._made[key] = folder, hub.outline(source, revision, folder, job)
        return self._made[key]

    @contextmanager
    def _naming_sources(self) -> Iterator[None]:
        """The scratch folder would mean nothing to the reader of an error."""
        try:
            yield
        except ModelError as error:
            message = str(error)
            for folder, source in self._sources.items():
                message = message.replace(str(folder), source.rstrip("/"))
            raise type(error)(error.reason, message, error.retry_after) from None


def _has_header(file: Path) -> bool:
    return file.suffix == ".safetensors"


def _stated_dtype(folder: Path) -> Dtype:
    fields = open_checkpoint(folder).config()
    stated = fields.get("dtype") or fields.get("torch_dtype")
    return "bfloat16" if stated == "bfloat16" else "float16" if stated == "float16" else "float32"
