"""What a cluster would refuse in a manifest that `hotseat serve -f` takes, found with no cluster."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from hotseat_spec import assignment, crd
from hotseat_spec.manifest import did_you_mean
from hotseat_spec.quantity import parse_quantity
from hotseat_spec.resources import GPU, count_gpus
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.workload import PodSettings

PVC_NAME = r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?"
# A pod's annotations may hold 256 KiB in all, and an assignment carries two revisions.
_MAX_SETTINGS_BYTES = 100 * 1024
# What the operator adds to each revision of an entry of spec.models: an id, a commit, flags and JSON punctuation.
_ENTRY_BYTES = 200
_KEY_VARIABLES = ("HOTSEAT_API_KEYS", "APHRODITE_API_KEY", "VLLM_API_KEY")
_ADMIN_KEY_VARIABLES = ("HOTSEAT_ADMIN_KEY", "APHRODITE_ADMIN_KEY")
KEYS_FOLDER = "/etc/hotseat/keys"

_TYPES: Mapping[str, tuple[tuple[type, ...], str]] = {
    "object": ((dict,), "a mapping"),
    "array": ((list,), "a list"),
    "string": ((str,), "text in quotes"),
    "boolean": ((bool,), "true or false"),
    "integer": ((int,), "a whole number"),
    "number": ((int, float), "a number"),
    "int-or-string": ((int, str), "a whole number, or have a unit"),
}
_TEXTS = {"type": "object", "additionalProperties": {"type": "string"}}
_METADATA = {
    "type": "object",
    "properties": {
        **{name: {"type": "string"} for name in ("name", "namespace", "generateName")},
        **dict.fromkeys(("labels", "annotations"), _TEXTS),
        **{name: {} for name in ("uid", "resourceVersion", "generation", "creationTimestamp", "selfLink")},
        **{name: {} for name in ("deletionTimestamp", "deletionGracePeriodSeconds", "finalizers")},
        **{name: {} for name in ("ownerReferences", "managedFields")},
    },
}


def refusals(manifest: Mapping[str, Any], spec: ModelServerSpec) -> list[str]:
    """Why a cluster would refuse the manifest, whose parsed spec is `spec`. The chart's policy is not known here."""
    schema = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    errors = list(_schema_errors(manifest["metadata"], _METADATA, "metadata"))
    errors += _schema_errors(manifest["spec"], schema, "spec")
    amounts = chain(
        _bad_amounts(spec.resources, "spec.resources"),
        _bad_amounts(spec.router.resources if spec.router else {}, "spec.router.resources"),
    )
    return errors or [*_broken_rules(manifest["metadata"]["name"], spec), *amounts, *operator_refusals(spec)]


def _broken_rules(name: str, spec: ModelServerSpec) -> Iterator[str]:
    """Checks the CRD's CEL rules in Python, but for those of `Check`. A test makes sure that none is missing."""
    if not re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
        yield "metadata.name: the name is also a Service's: at most 63 of a-z, 0-9 and '-', starting with a letter"
    for path, single in spec.by_field().items():
        scheme, is_url, place = single.only_model.source.partition("://")
        if is_url and scheme not in ("pvc", "s3"):
            kinds = "a hub id, a path, pvc://CLAIM/FOLDER or s3://BUCKET/FOLDER"
            yield f"{path}: source must be {kinds}, and not another kind of URL"
        if is_url and place[:1] in ("", "/"):
            yield f"{path}: source must name a claim or a bucket after ://"
        if single.only_model.revision and (is_url or scheme.startswith("/")):
            advice = "to read another source again, change rollout.nonce"
            yield f"{path}: only a model from the hub has a revision; {advice}"
        if (single.engine.device, single.engine.backend) == ("cuda", "cpu"):
            yield f"{_beside(path, 'engine')}: the cpu back end cannot run on the device cuda"
    if spec.auth.secret_name and spec.auth.secret_name == spec.credentials.secret_name:
        yield "spec: auth and credentials need separate Secrets, since every value in the first is an API key"


def operator_refusals(spec: ModelServerSpec) -> Iterator[str]:
    """What is wrong with a spec that the CRD's schema cannot catch."""
    for where, pvc in pvcs_by_field(spec).items():
        if not re.fullmatch(PVC_NAME, pvc):
            yield f"{where}: {pvc!r} is not the name of a claim; write pvc://CLAIM/FOLDER"
    yield from _wrong_gpu_count(spec)
    if spec.scale_to_zero and not spec.scale_to_zero.after:
        yield "spec.scaleToZero.after must be more than 0, such as 30m; to stop all pods, set spec.replicas to 0"
    if refusal := unchecked_keys(spec, spec.pod, "spec.pod"):
        yield refusal
    singles = spec.by_field().values()
    size = len(spec.model_dump_json(exclude_unset=True, include={"rollout", "server", "models"}).encode())
    for single in singles:
        sent = {"engine"} if spec.models else {"model", "adapters", "engine"}
        size += len(single.model_dump_json(exclude_unset=True, include=sent).encode())
        # Each adapter may later be pinned, which adds its name, a 40-digit commit and JSON punctuation.
        size += sum(len(adapter.name.encode()) + 46 for adapter in single.adapters)
    size += _ENTRY_BYTES * len(spec.models)
    if size > _MAX_SETTINGS_BYTES:
        fields = "spec.models, spec.engine" if spec.models else "spec.model, spec.adapters"
        yield (
            f"{fields} and spec.rollout take {size // 1024} KiB, and a pod's assignment has room for "
            f"{_MAX_SETTINGS_BYTES // 1024}; give a long chatTemplate as the path of a mounted file"
        )


def key_variable(env: Iterable[Mapping[str, Any]], *, has_secret: bool) -> str | None:
    """A variable that gives a server an API key. An admin key is one only where some key is needed anyway."""
    names = (*_KEY_VARIABLES, *(_ADMIN_KEY_VARIABLES if has_secret else ()))
    given = (each.get("name") for each in env if each.get("value") or each.get("valueFrom"))
    return next((name for name in given if name in names), None)


def unchecked_keys(spec: ModelServerSpec, pod: PodSettings, where: str) -> str | None:
    """A router sees only the keys of auth.secretName. With others it must let in all, and anyone could wake a pod."""
    if spec.scale_to_zero is None:
        return None
    has_secret = spec.auth.secret_name is not None
    if name := key_variable(pod.env, has_secret=has_secret):
        source = f"{where}.env sets {name}"
    elif has_secret and any(mount.get("mountPath") == KEYS_FOLDER for mount in pod.volume_mounts):
        source = f"{where}.volumeMounts replaces {KEYS_FOLDER}"
    else:
        return None
    return f"{source}, but with spec.scaleToZero the router checks the API keys; give them all by spec.auth.secretName"


def _wrong_gpu_count(spec: ModelServerSpec) -> Iterator[str]:
    """Too few GPUs could never load the model with the most ranks, and too many would be paid for and left idle."""
    engines = {path: single.engine for path, single in spec.by_field().items() if single.engine.device != "cpu"}
    ranks = {path: engine.tensor_parallel_size * engine.pipeline_parallel_size for path, engine in engines.items()}
    if (gpus := count_gpus(spec)) and ranks and gpus != ranks[path := max(ranks, key=ranks.__getitem__)]:
        which = f"the model with the most ranks, {path}," if spec.models else "the model"
        yield (
            f"spec.resources asks for {gpus} {GPU}, but {which} runs on {ranks[path]}: engine.tensorParallelSize "
            f"({engines[path].tensor_parallel_size}) times engine.pipelineParallelSize "
            f"({engines[path].pipeline_parallel_size}). Make the two agree."
        )


def pvcs_by_field(spec: ModelServerSpec) -> dict[str, str]:
    """The PersistentVolumeClaim of each pvc:// source, by the path of its field."""
    sources: dict[str, str] = {}
    for path, single in spec.by_field().items():
        sources |= {f"{path}.source": single.only_model.source, f"{path}.tokenizer": single.only_model.tokenizer or ""}
        adapters = _beside(path, "adapters")
        sources |= {f"{adapters}[{index}].source": adapter.source for index, adapter in enumerate(single.adapters)}
    return {field: found[0] for field, source in sources.items() if (found := assignment.split_pvc_source(source))}


def _beside(model_path: str, field: str) -> str:
    """The path of a field that is inside an entry of spec.models, but beside spec.model."""
    return f"{model_path.removesuffix('.model')}.{field}"


def _schema_errors(value: Any, schema: Mapping[str, Any], path: str) -> Iterator[str]:
    """Pydantic also takes "4" for 4 and max_model_len for maxModelLen. The API server does not."""
    kind = "int-or-string" if schema.get("x-kubernetes-int-or-string") else schema.get("type")
    if value is None or kind is None:
        return
    types, wanted = _TYPES[kind]
    # kubectl sends 4.0 as 4.
    if (int if isinstance(value, float) and value.is_integer() else type(value)) not in types:
        yield f"{path} must be {wanted}, not {value!r}"
    elif kind == "array":
        for index, item in enumerate(value):
            yield from _schema_errors(item, schema["items"], f"{path}[{index}]")
    elif kind == "object" and not schema.get("x-kubernetes-preserve-unknown-fields"):
        known = schema.get("properties", {})
        for name, inner in value.items():
            if (inner_schema := known.get(name, schema.get("additionalProperties"))) is None:
                yield f"{path}.{name} is not a known field{did_you_mean(str(name), known)}"
            else:
                yield from _schema_errors(inner, inner_schema, f"{path}.{name}")


def _bad_amounts(resources: Mapping[str, Any], field: str) -> Iterator[str]:
    """The CRD lets these mistakes through, and the API server then refuses the Deployment."""
    requests, limits = (resources.get(side) or {} for side in ("requests", "limits"))
    for side, amounts in (("requests", requests), ("limits", limits)):
        for name, written in amounts.items():
            path, amount = f"{field}.{side}.{name}", parse_quantity(written)
            if name not in ("cpu", "memory", "ephemeral-storage") and not re.search("/|^hugepages-", str(name)):
                meant = GPU if "gpu" in str(name).lower() else None
                yield f"{path} is not a resource{did_you_mean(meant or str(name), ('cpu', 'memory', GPU))}"
            elif amount is None:
                yield f"{path}: {written!r} is not written like 2, 500m or 8Gi"
            elif name == GPU and amount != int(amount):
                yield f"{path} must be a whole number, not {written!r}"
            elif name == GPU and amount != parse_quantity(limits.get(GPU)):
                yield f"{path} needs a limit of the same size"
            elif (limit := parse_quantity(limits.get(name))) is not None and amount > limit:
                yield f"{path} is {written}, more than its limit of {limits[name]}"
