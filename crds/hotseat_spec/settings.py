"""The spec of a ModelServer. A field's docstring is its help text and its `kubectl explain` entry."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, WithJsonSchema, field_validator, model_validator

from hotseat_spec.base import INT_OR_STRING, Bytes, Flag, NoFlag, Seconds, Settings

NO_CHAT_TEMPLATE = "none"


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

    name: str = Field(min_length=1, max_length=256)
    """What requests give as `model` to use the adapter."""
    source: str = Field(min_length=1)
    """A Hugging Face id, the path of a folder, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER."""
    revision: str | None = Field(None, min_length=1)
    """The branch, tag or commit of an adapter on the hub. Unset means its main branch."""
    nonce: str | None = Field(None, min_length=1)
    """Any text. Changing it reads the source again, without reloading the model."""

    @field_validator("name")
    @classmethod
    def _can_be_listed(cls, name: str) -> str:
        # Gateways read adapter names from a metric's label, which separates them with commas.
        if "," in name or name != name.strip() or not name.isprintable():
            raise ValueError(f"{name!r} must be printable, with no comma in it and no space around it")
        return name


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
    """The size of the KV cache, such as 4Gi. Unset means up to 2Gi on a CPU, and what the weights leave on a GPU."""
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    """The fraction of the GPU's memory to use for weights, activations and KV cache together."""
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


class CheckMessage(Settings):
    """One message of a check's conversation."""

    role: Literal["system", "developer", "user", "assistant"]
    """Who speaks."""
    content: str
    """The message's text."""


class CheckFunction(Settings):
    """A function that the model may call."""

    name: str = Field(min_length=1, max_length=256)
    """The name to call it by."""
    description: str = Field(default_factory=str)
    """What it does, for the model to read."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """The JSON schema of its arguments."""
    strict: bool = False
    """As in OpenAI's API."""


class CheckTool(Settings):
    """A tool, as OpenAI's API takes it."""

    type: Literal["function"] = "function"
    """The kind of tool."""
    function: CheckFunction


class ExpectedCall(Settings):
    """A call to one of the tools that the answer must make."""

    name: str = Field(min_length=1)
    """The function's name."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Arguments that the call must have, with these very values. It may have others too."""


class Check(Settings):
    """A conversation or a prompt that a new model must answer well before it gets traffic."""

    messages: tuple[CheckMessage, ...] = Field((), min_length=1)
    """A conversation to answer greedily through the chat route, each message as {role, content}."""
    prompt: str | None = Field(None, min_length=1)
    """In place of messages: text to complete greedily, with no chat template, or else to embed."""
    expect: str | None = None
    """A regular expression that must be found in the answer's content, or in the completion."""
    tools: tuple[CheckTool, ...] = Field((), min_length=1)
    """With messages: the tools that the model may call, each as {type: function, function: {name, description,
    parameters}}."""
    expect_call: ExpectedCall | None = None
    """With tools: a call that the answer must make, as {name, arguments}. It may have more arguments than these."""
    max_tokens: int = Field(32, ge=1)
    """The most tokens to generate, reasoning included."""
    adapter: str | None = Field(None, min_length=1)
    """The name of an adapter to answer with."""
    near: str | None = Field(None, min_length=1)
    """For an embedding model, in place of expect: a text that the prompt must be closer to than it is to `far`."""
    far: str | None = Field(None, min_length=1)
    """The text that the prompt must be further from, by cosine similarity."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        given = [each is not None for each in (self.expect, self.near, self.far)]
        if bool(self.messages) == (self.prompt is not None):
            raise ValueError("needs either messages or a prompt, and not both")
        if not self.messages:
            if self.tools or self.expect_call:
                raise ValueError("tools and expectCall need messages in place of the prompt")
            if given not in ([True, False, False], [False, True, True]):
                raise ValueError("needs either expect or, for an embedding model, both near and far")
        elif self.near or self.far:
            raise ValueError("near and far are for an embedding model, and need a prompt in place of the messages")
        elif self.expect is None and self.expect_call is None:
            raise ValueError("messages need expect or expectCall")
        elif self.expect_call and self.expect_call.name not in [tool.function.name for tool in self.tools]:
            raise ValueError(f"expectCall names {self.expect_call.name}, which is not among the check's tools")
        return self

    @field_validator("expect")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        return pattern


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
    tool_call_parser: Literal["auto", "hermes", "llama3_json", "mistral"] = "auto"
    """How the model writes tool calls. auto detects that from the chat template. Qwen uses hermes."""
    reasoning_parser: Literal["auto", "none", "deepseek_r1", "qwen3"] = "auto"
    """All but none return a chat answer's leading <think> block as reasoning_content."""
    trust_request_chat_template: bool = False
    """Let a request bring its own chat template. A template is a program, which can take any time and memory."""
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
    timeout_keep_alive: Seconds = 75
    """How long an idle connection is kept. Make it longer than a proxy's idle timeout, which is often 60 s."""
    max_connection_age: Seconds = 120
    """A connection older than this is closed after its next response, so that new replicas get their share."""

    @field_validator("metric_labels")
    @classmethod
    def _are_not_reserved(cls, labels: tuple[str, ...]) -> tuple[str, ...]:
        if taken := {"model_name", "finished_reason", "le", "quantile"}.intersection(labels):
            raise ValueError(f"{min(taken)} is a label that the server sets itself")
        return tuple(dict.fromkeys(labels))


class CacheSettings(Settings):
    """Where downloaded models are kept."""

    size: Bytes | None = None
    """The most disk space for downloads, such as 200Gi. Unused models are evicted first. Unset means what
    the disk and the pod's limit on ephemeral-storage have room for."""
    claim_name: str | None = Field(None, min_length=1)
    """A PersistentVolumeClaim (PVC) for the cache, which pods may share. Unset means an emptyDir. Editing it replaces
    the pods."""


class AuthSettings(Settings):
    """Who may call the API."""

    secret_name: str | None = Field(None, min_length=1)
    """A Secret whose values are the API keys, one to a line. Changes to the Secret apply with no restart, but
    naming another replaces the pods. Unset means that no key is needed."""


class CredentialsSettings(Settings):
    """How the pods authenticate to a model's source. Editing it replaces the pods."""

    secret_name: str | None = Field(None, min_length=1)
    """A Secret whose entries become environment variables: HF_TOKEN for the hub, or AWS_ACCESS_KEY_ID and
    AWS_SECRET_ACCESS_KEY for S3."""


class PodSettings(Settings):
    """Additions to the pods, with the meaning that they have in a Pod. Editing them replaces the pods."""

    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels that a node must have."""
    tolerations: tuple[dict[str, Any], ...] = ()
    """Taints that the pods tolerate."""
    affinity: dict[str, Any] = Field(default_factory=dict)
    """Scheduling constraints."""
    env: tuple[dict[str, Any], ...] = ()
    """Environment variables of the server's container."""
    volumes: tuple[dict[str, Any], ...] = ()
    """More volumes."""
    volume_mounts: tuple[dict[str, Any], ...] = ()
    """Where those volumes appear in the server's container."""
    image_pull_secrets: tuple[dict[str, Any], ...] = ()
    """Secrets for pulling the image, each as {name: NAME}."""
    runtime_class_name: str | None = Field(None, min_length=1)
    """The container runtime's class, such as nvidia."""
    priority_class_name: str | None = Field(None, min_length=1)
    """The pods' PriorityClass."""
    service_account_name: str | None = Field(None, min_length=1)
    """The pods' service account, as for a cloud's workload identity. Its API token is not mounted."""
    labels: dict[str, str] = Field(default_factory=dict)
    """More labels for the pods."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """More annotations for the pods."""
    security_context: dict[str, Any] = Field(default_factory=dict)
    """Fields of the pods' security context, such as runAsUser or fsGroup, on top of the restricted defaults."""


# The amounts are left untyped, since int-or-string would refuse `cpu: 0.5`, which a Pod accepts.
_AMOUNTS = {"type": "object", "additionalProperties": {"x-kubernetes-preserve-unknown-fields": True}}
_RESOURCES_SCHEMA = {
    "type": "object",
    "properties": {
        "requests": {"description": "What the scheduler sets aside for the container.", **_AMOUNTS},
        "limits": {"description": "The most that the container may use, and its GPUs.", **_AMOUNTS},
    },
}


class ModelServerSpec(Settings):
    """A model, and how to serve it. Only model.source is required."""

    model: ModelSettings
    adapters: tuple[AdapterSettings, ...] = Field(
        (), json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
    )
    """LoRA adapters and soft prompts, each as {name, source}. Editing them does not reload the model."""
    engine: EngineSettings = EngineSettings()
    rollout: RolloutSettings = RolloutSettings()
    server: ServerSettings = ServerSettings()
    cache: CacheSettings = CacheSettings()
    auth: AuthSettings = AuthSettings()
    credentials: CredentialsSettings = CredentialsSettings()
    replicas: int = Field(1, ge=0)
    """The number of pods."""
    resources: Annotated[dict[str, Any], WithJsonSchema(_RESOURCES_SCHEMA)] = Field(default_factory=dict)
    """The container's requests and limits. With no nvidia.com/gpu among them, the model runs on the CPU."""
    image: str | None = Field(None, min_length=1)
    """The server image, in place of the chart's."""
    pod: PodSettings = PodSettings()

    @field_validator("adapters")
    @classmethod
    def _have_unique_names(cls, adapters: tuple[AdapterSettings, ...]) -> tuple[AdapterSettings, ...]:
        names = [adapter.name for adapter in adapters]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two have the name {twice[0]}")
        return adapters

    @model_validator(mode="after")
    def _checks_have_their_adapters(self) -> Self:
        for check in self.rollout.checks:
            if check.adapter not in (None, *(adapter.name for adapter in self.adapters)):
                raise ValueError(f"rollout.checks names the adapter {check.adapter}, which is not among the adapters")
        return self
