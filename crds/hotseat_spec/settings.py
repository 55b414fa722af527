"""The spec of a ModelServer. A field's docstring is its help text and its `kubectl explain` entry."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, WithJsonSchema, field_validator, model_validator

from hotseat_spec.base import INT_OR_STRING, KEYED_BY_NAME, Bytes, Flag, NoFlag, Seconds, Settings
from hotseat_spec.checks import Check
from hotseat_spec.workload import (
    RESOURCES_SCHEMA,
    AuthSettings,
    CacheSettings,
    CredentialsSettings,
    PodSettings,
    RouterSettings,
    ScaleToZeroSettings,
)

NO_CHAT_TEMPLATE = "none"
MAX_MODELS = 256


def _can_be_listed(name: str) -> str:
    # Gateways read names from a metric's label, which separates them with commas.
    if "," in name or name != name.strip() or not name.isprintable():
        raise ValueError(f"{name!r} must be printable, with no comma in it and no space around it")
    return name


def _refuse_repeats(names: Iterable[str], what: str = "two") -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{what} have the name {twice[0]}")


_Name = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_can_be_listed)]


class ModelSettings(Settings):
    """The model to serve. Editing it switches the model in the running pods."""

    source: str = Field(min_length=1)
    """A Hugging Face model id, the path of a folder, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER."""
    revision: str | None = Field(None, min_length=1)
    """The branch, tag or commit of a hub model. Unset means its main branch."""
    aliases: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Flag("--served-model-name")] = ()
    """More names that requests may give as `model`."""
    tokenizer: str | None = Field(None, min_length=1)
    """A source, written like the model's, whose tokenizer and chat template are used in place of the model's own."""
    chat_template: str | None = Field(None, min_length=1)
    """A Jinja chat template, or the path of a file that holds one, in place of the model's own. none serves the
    model with no chat."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The data type of the weights. auto means the checkpoint's own, but 16 bits on a GPU."""
    quantization: Literal["none", "int8"] = "none"
    """int8 quantizes the weights as they load, which halves their memory. For a quantized checkpoint, leave none."""
    max_model_len: int | None = Field(None, ge=2)
    """The context length, in tokens of prompt and output. Unset means the model's own, or less if memory is short."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model whose type `transformers` lacks. That code can do anything."""
    allow_pickle: bool = False
    """Load weights from pytorch_model.bin files, if there are no safetensors. Only tensors are read from them."""


class AdapterSettings(Settings):
    """A LoRA adapter or a soft prompt, as PEFT saves them."""

    name: _Name
    """What requests give as `model` to use the adapter."""
    source: str = Field(min_length=1)
    """A Hugging Face id, the path of a folder, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER."""
    revision: str | None = Field(None, min_length=1)
    """The branch, tag or commit of an adapter on the hub. Unset means its main branch."""
    nonce: str | None = Field(None, min_length=1)
    """Any text. Changing it reads the source again, without reloading the model."""


class EngineSettings(Settings):
    """How the model runs. Editing it reloads the model in the running pods."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the model runs. auto takes a GPU if there is one."""
    backend: Literal["auto", "cpu", "triton", "reference"] = "auto"
    """The kernel back end. auto means cpu on a CPU and triton on a GPU; reference is plain PyTorch, and slow."""
    max_num_seqs: int = Field(256, ge=1)
    """The most sequences that run at once. Others wait in the queue."""
    max_num_batched_tokens: int | None = Field(None, ge=1)
    """The most tokens in one step; longer prompts are prefilled in chunks. Unset means 512 on a CPU and 8192 on a
    GPU."""
    kv_cache_memory_bytes: Bytes | None = None
    """The size of the KV cache, such as 4Gi. Unset means up to 2Gi on a CPU, and what the weights leave on a GPU.
    With spec.models it means about the weights' size, or more if the context needs it."""
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    """The fraction of the GPU's memory to use for weights, activations and KV cache together. With spec.models, a
    value that is set is this model's share, and its KV cache fills it."""
    tensor_parallel_size: int = Field(1, ge=1, le=64)
    """The number of GPUs across which each layer is sharded. On a CPU they are processes."""
    pipeline_parallel_size: int = Field(1, ge=1, le=64)
    """The number of pipeline stages, each of tensorParallelSize GPUs. More stages add memory, not speed."""
    enforce_eager: bool = False
    """Launch every kernel from Python, with no CUDA graphs and no replay. Steps are slower, and loading is faster."""
    torch_compile: bool = False
    """Use torch.compile for a model that runs on the `transformers` back end."""
    speculative_tokens: int | None = Field(None, ge=0, le=15)
    """The most draft tokens in a step of speculative decoding, which proposes them by n-gram lookup while few requests
    run. 0 turns it off. Unset means 5 on the cpu back end, where it changes no bit of the output, and 0 on others."""
    cpu_threads: int | None = Field(None, ge=1, le=1024)
    """Threads that run the model on a CPU. Unset means the physical cores, within the container's CPU limit."""


class ModelEntry(ModelSettings):
    """One of several models. It has the fields of spec.model too. Editing it disturbs no other entry."""

    name: _Name
    """What requests give as `model`."""
    # The API server estimates the cost of the CRD's rules from this limit and those of the lists.
    source: str = Field(min_length=1, max_length=1024)
    """A Hugging Face model id, the path of a folder, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER."""
    adapters: tuple[AdapterSettings, ...] = Field((), json_schema_extra=KEYED_BY_NAME)
    """This model's LoRA adapters and soft prompts, each as {name, source}."""
    engine: EngineSettings = EngineSettings()
    """Fields that replace those of spec.engine for this model."""
    checks: tuple[Check, ...] = Field((), max_length=64)
    """Chats or prompts that this model must answer as expected, written like rollout.checks."""
    pinned: bool = False
    """Keep the model loaded in every replica. It is never parked."""
    nonce: str | None = Field(None, min_length=1)
    """Any text. Changing it makes a new revision of this model, so its source is resolved and read again."""
    allow_embedding_change: bool = False
    """Allow a switch of this model to one that gives different vectors. Existing indexes must then be rebuilt."""

    @model_validator(mode="after")
    def _checks_have_their_adapters(self) -> Self:
        _require_adapters(self.checks, self.adapters, "checks")
        return self

    @property
    def names(self) -> list[str]:
        """All that a request may give as `model`."""
        return [*dict.fromkeys((self.name, *self.aliases)), *(adapter.name for adapter in self.adapters)]


def _require_adapters(checks: Iterable[Check], adapters: tuple[AdapterSettings, ...], field: str) -> None:
    for check in checks:
        if check.adapter not in (None, *(adapter.name for adapter in adapters)):
            raise ValueError(f"{field} names the adapter {check.adapter}, which is not among the adapters")


class SharingSettings(Settings):
    """How models share a replica. Edits apply with no reload."""

    idle_timeout: Seconds | None = None
    """Park a model that has had no request for this long. Unset means only when another model needs its memory."""
    host_memory: Bytes | None = None
    """The most host memory for parked models, such as 64Gi. Past it, the least recently used is unloaded. Unset means
    what the container's memory leaves."""


_PERCENTAGE = "^([1-9][0-9]?|100)%$"
_COUNT_OR_PERCENTAGE = {**INT_OR_STRING, "minimum": 1, "pattern": _PERCENTAGE}


class RolloutSettings(Settings):
    """How a switch from one model to the next is carried out."""

    strategy: Literal["Auto", "Overlap", "Replace"] = "Auto"
    """Overlap loads the new model beside the old. Replace unloads the old one first, and holds requests meanwhile.
    Auto overlaps if both fit in memory."""
    checks: tuple[Check, ...] = ()
    """Chats or prompts that a new model must answer as expected. If it fails one, the last good model serves."""
    drain_timeout: Seconds = 120
    """How long running requests get to finish when their model is unloaded, before they end with an error."""
    hold_timeout: Seconds = 300
    """How long a request may be held while a model is replaced, before it is answered with 503."""
    max_held_requests: int = Field(1024, ge=0)
    """The most requests that are held at once. Further ones are answered with 503."""
    load_timeout: Seconds = 900
    """How long loading, warm-up and checks may take before the model counts as failed. Downloading is not counted."""
    nonce: str | None = Field(None, min_length=1)
    """Any text. Changing it makes a new revision of the same model, so the source is resolved and read again."""
    allow_embedding_change: bool = False
    """Allow a switch to an embedding model that gives different vectors. Existing indexes must then be rebuilt."""
    max_unavailable: Annotated[int | str, WithJsonSchema(_COUNT_OR_PERCENTAGE), NoFlag()] = 1
    """How many replicas may be switching or down at once, as a number or a percentage such as 25%. The first
    replica always switches alone."""
    partition: Annotated[int | None, NoFlag()] = Field(None, ge=0)
    """Stop once this many replicas serve the new model, until the partition is raised or unset."""
    paused: Annotated[bool, NoFlag()] = False
    """Start no further switch and replace no further pod. A failure is still rolled back."""
    switch_timeout: Annotated[Seconds, NoFlag()] = 3600
    """How long one pod's whole switch may take, download included, before the model counts as failed. It starts
    afresh with each retry after a transient fault."""

    @field_validator("max_unavailable")
    @classmethod
    def _allows_a_switch(cls, value: int | str) -> int | str:
        if not (value >= 1 if isinstance(value, int) else re.match(_PERCENTAGE, value)):
            raise ValueError(f"{value!r} is neither a number from 1 up nor a percentage such as 25%")
        return value

    def for_server(self) -> Self:
        """Leaves out the fields that only the operator reads, since an older server would refuse them."""
        fields = type(self).model_fields
        operator_only = {name for name, field in fields.items() if NoFlag() in field.metadata}
        # The nonce travels in the revision.
        return self.model_validate(self.model_dump(exclude_unset=True, exclude=operator_only | {"nonce"}))


class SamplingDefaults(Settings):
    """Defaults for the fields that a request leaves out. They override the model's generation_config.json."""

    temperature: float | None = Field(None, ge=0, le=100)
    """0 is greedy."""
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    """Sample from this many of the likeliest tokens. 0 keeps all."""
    top_p: float | None = Field(None, ge=0, le=1)
    """Sample from the fewest tokens whose probabilities add up to this."""
    min_p: float | None = Field(None, ge=0, le=1)
    """Drop tokens whose probability is below this fraction of the likeliest token's."""
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    """Above 1 it discourages tokens of the prompt and the output."""
    presence_penalty: float | None = Field(None, ge=-100, le=100)
    """Subtracted once from the logit of each token that is in the output."""
    frequency_penalty: float | None = Field(None, ge=-100, le=100)
    """Subtracted from a token's logit for each time that the token is in the output."""
    max_new_tokens: int | None = Field(None, ge=1, lt=2**31)
    """The default of max_tokens."""

    def as_params(self) -> dict[str, Any]:
        """The defaults that are set, under the names that requests use."""
        given = self.model_dump(exclude_none=True, by_alias=False)
        return {name.replace("_new_", "_"): value for name, value in given.items()}


_LABEL = "^[a-zA-Z][a-zA-Z0-9_]*$"


_HTTP_URL = "^https?://[^/ ]"
ToolCallParser = Literal[
    "auto",
    "deepseek_v3",
    "deepseek_v31",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "granite4",
    "hermes",
    "kimi_k2",
    "llama3_json",
    "llama4_json",
    "llama4_pythonic",
    "minimax_m2",
    "mistral",
    "openai",
    "phi4_mini_json",
    "pythonic",
    "qwen3_coder",
    "qwen3_xml",
]
ReasoningParser = Literal[
    "auto",
    "none",
    "deepseek_r1",
    "deepseek_v3",
    "gemma4",
    "glm45",
    "kimi_k2",
    "minimax_m2",
    "mistral",
    "nemotron_v3",
    "openai_gptoss",
    "qwen3",
]


class ServerSettings(Settings):
    """The HTTP server. Edits apply with no reload."""

    sampling_defaults: Annotated[SamplingDefaults, Flag("--override-generation-config")] = SamplingDefaults()
    """Defaults for requests, such as {"temperature": 0.7}."""
    generation_config: Literal["auto", "none"] = "auto"
    """auto takes further defaults from the model's generation_config.json."""
    max_length: int = Field(256, ge=1)
    """The default output length of a KoboldAI request, in tokens. KoboldAI clients are also told to ask for it."""
    response_role: str = Field("assistant", min_length=1)
    """The role of a chat's answer."""
    tool_call_parser: ToolCallParser = "auto"
    """How the model writes tool calls, by vLLM's name for the format. auto finds that out from the chat template."""
    reasoning_parser: ReasoningParser = "auto"
    """How the model marks its reasoning, by vLLM's name for the format. auto finds that out from the chat template,
    and none leaves the reasoning in the content."""
    trust_request_chat_template: bool = False
    """Let a request bring its own chat template. A template is a program, which can take any time and memory."""
    allow_special_tokens: bool = False
    """Read a control token's text in a user's or a tool's message as that token. Whoever writes such a message
    can then forge others."""
    max_tokens_is_ceiling: bool = False
    """Lower a request's max_tokens to what its prompt leaves of the context, and do not refuse the request. The
    Messages API always does."""
    response_store_size: Bytes = 256 << 20
    """The memory for responses that later requests may continue, such as 1Gi. The oldest are forgotten first."""
    return_tokens_as_token_ids: bool = False
    """Name tokens in logprobs as token_id:N, unless a request says otherwise."""
    max_waiting_requests: int = Field(2048, ge=0)
    """The most sequences that wait, beyond the engine's maxNumSeqs. A request that would have more ahead of it is
    answered with 429."""
    send_timeout: Seconds = 30
    """An answer is ended when its client has read nothing for this long. 0 means never."""
    step_timeout: Seconds | None = None
    """An engine that has work and finishes no step for this long is ended and replaced. 0 means never. Unset means a
    limit that is short for an engine that is stopped or deadlocked, and long for one that computes or compiles."""
    allowed_origins: tuple[str, ...] = ("*",)
    """The web origins that may call the API. Pages of other origins get 403 for all but GET, HEAD and OPTIONS."""
    allowed_methods: tuple[str, ...] = ("*",)
    """The HTTP methods that those origins may use."""
    allowed_headers: tuple[str, ...] = ("*",)
    """The headers that those origins may send."""
    allow_credentials: bool = False
    """Let those origins send cookies and client certificates."""
    root_path: str | None = Field(None, pattern="^/")
    """The prefix under which a proxy exposes this server, such as /llm. Routes answer with and without it."""
    no_ui: bool = False
    """Serve no page at /."""
    ui_file: str | None = Field(None, pattern="[.]html?$")
    """The path of an .html file to serve at / in place of Hotseat's page, such as your copy of KoboldAI Lite. Anyone
    may read it, with no key."""
    metric_labels: tuple[Annotated[str, Field(pattern=_LABEL)], ...] = Field((), max_length=8)
    """Labels that clients may set on the metrics of their requests."""
    metric_labels_header: str = Field("x-custom-labels", pattern="^[a-zA-Z0-9_-]+$")
    """The header that has the values of metricLabels, as a JSON object."""
    disable_log_requests: bool = False
    """Do not log a line for each request."""
    request_log_format: Literal["text", "json"] = "text"
    """The format of a request's log line."""
    log_prompts: bool = False
    """Add the prompt to a request's log line."""
    max_log_len: int = Field(1000, ge=0, lt=2**31)
    """The most characters of a prompt that are logged."""
    disable_log_stats: bool = False
    """Do not log a throughput line every 10 seconds under load."""
    otlp_traces_endpoint: str | None = Field(None, json_schema_extra={"pattern": _HTTP_URL})
    """Send a span for each request to this OTLP/HTTP URL, such as http://collector:4318/v1/traces."""
    timeout_keep_alive: Seconds = 75
    """How long an idle connection is kept. Make it longer than a proxy's idle timeout, which is often 60 s."""
    max_connection_age: Seconds = 120
    """A connection older than this is closed after its next response, so that new replicas get their share."""

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _is_otlp_over_http(cls, url: str | None) -> str | None:
        if url is not None and not re.match(_HTTP_URL, url):
            raise ValueError("must be an OTLP/HTTP URL, such as http://collector:4318/v1/traces, and not gRPC")
        return url

    @field_validator("metric_labels")
    @classmethod
    def _are_not_reserved(cls, labels: tuple[str, ...]) -> tuple[str, ...]:
        if taken := {"model_name", "finished_reason", "le", "quantile"}.intersection(labels):
            raise ValueError(f"{min(taken)} is a label that the server sets itself")
        return tuple(dict.fromkeys(labels))


class ModelServerSpec(Settings):
    """The models, and how to serve them. Only model.source is required, or else a list of models."""

    model: ModelSettings | None = None
    models: tuple[ModelEntry, ...] = Field((), min_length=1, max_length=MAX_MODELS, json_schema_extra=KEYED_BY_NAME)
    """In place of model: several models that share the replicas, each as {name, source}. The first answers requests
    that name no model."""
    adapters: tuple[AdapterSettings, ...] = Field((), json_schema_extra=KEYED_BY_NAME)
    """LoRA adapters and soft prompts, each as {name, source}. Editing them does not reload the model."""
    engine: EngineSettings = EngineSettings()
    rollout: RolloutSettings = RolloutSettings()
    server: ServerSettings = ServerSettings()
    sharing: SharingSettings = SharingSettings()
    router: RouterSettings | None = None
    scale_to_zero: ScaleToZeroSettings | None = None
    cache: CacheSettings = CacheSettings()
    auth: AuthSettings = AuthSettings()
    credentials: CredentialsSettings = CredentialsSettings()
    replicas: int = Field(1, ge=0)
    """The number of pods."""
    resources: Annotated[dict[str, Any], WithJsonSchema(RESOURCES_SCHEMA)] = Field(default_factory=dict)
    """The container's requests and limits. With no nvidia.com/gpu among them, the model runs on the CPU."""
    image: str | None = Field(None, min_length=1)
    """The server image, in place of the chart's."""
    pod: PodSettings = PodSettings()

    @field_validator("adapters")
    @classmethod
    def _have_unique_names(cls, adapters: tuple[AdapterSettings, ...]) -> tuple[AdapterSettings, ...]:
        _refuse_repeats(adapter.name for adapter in adapters)
        return adapters

    @field_validator("models")
    @classmethod
    def _share_no_name(cls, models: tuple[ModelEntry, ...]) -> tuple[ModelEntry, ...]:
        _refuse_repeats((name for entry in models for name in entry.names), "two models, aliases or adapters")
        return models

    @model_validator(mode="after")
    def _has_one_kind_of_model(self) -> Self:
        if (self.model is None) == (not self.models):
            raise ValueError("needs either model or models, and not both")
        if self.models and (self.adapters or self.rollout.checks):
            raise ValueError("with models, adapters and checks belong in a model's entry")
        _require_adapters(self.rollout.checks, self.adapters, "rollout.checks")
        return self

    @property
    def only_model(self) -> ModelSettings:
        """For a spec that has no list of models, such as one from `for_entry`."""
        assert self.model is not None
        return self.model

    @property
    def runs_router(self) -> bool:
        return bool(self.models or self.router or self.scale_to_zero)

    def for_entry(self, entry: ModelEntry) -> Self:
        """The spec that would serve this entry alone, so that all that handles one model can handle an entry."""
        rollout: dict[str, object] = {}
        if entry.checks:
            rollout["checks"] = entry.checks
        if entry.nonce:
            rollout["nonce"] = "/".join(filter(None, (self.rollout.nonce, entry.nonce)))
        if entry.allow_embedding_change:
            rollout["allow_embedding_change"] = True
        model = entry.model_dump(exclude_unset=True, include=set(ModelSettings.model_fields))
        fields = {
            "model": ModelSettings.model_validate(model),
            "adapters": entry.adapters,
            "engine": EngineSettings.model_validate(self.engine.as_set() | entry.engine.as_set()),
            "rollout": self.rollout.model_copy(update=rollout),
        }
        given = {name: getattr(self, name) for name in self.model_fields_set - {"models"}}
        return self.model_validate(given | fields)

    def by_field(self) -> dict[str, Self]:
        """A spec with one model for each that this spec has, by the path of the model's field."""
        entries = {f"spec.models[{index}]": self.for_entry(entry) for index, entry in enumerate(self.models)}
        return entries or {"spec.model": self}
