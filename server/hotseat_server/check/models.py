"""Checks the models and the adapters of a valid spec, as far as they can be seen from this machine."""

import functools
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hotseat_engine.api.errors import ModelError, UntrustedCodeError, size_text
from hotseat_engine.loading.sources.locate import is_s3, local_folder
from hotseat_engine.preview import Outlines, Preview
from hotseat_engine.spec.prepared import Prepared
from hotseat_server.chat.template_formats import formats_for_tools
from hotseat_server.check import fit
from hotseat_server.check.dry_run import DryRun
from hotseat_server.check.findings import Finding, of_error, unchecked
from hotseat_server.check.gpus import Gpu
from hotseat_server.check.sharing import Sized, check_sharing
from hotseat_spec.assignment import split_pvc_source
from hotseat_spec.resources import GPU, count_gpus, memory_limit
from hotseat_spec.settings import NO_CHAT_TEMPLATE, AdapterSettings, ModelServerSpec, ModelSettings


class _OnlyInPodError(Exception):
    """A pod can read something that this machine cannot. The message says why."""


@dataclass
class ModelChecker:
    scratch: Path
    gpus: Sequence[Gpu]
    memory_limit: int | None
    copies: Sequence[tuple[str, Path]]
    """Pairs of a source and the folder on this machine that has a copy of it."""
    trust_remote_code: bool

    def __post_init__(self) -> None:
        self._outlines = Outlines(self.scratch)
        # That logger would warn about the context on this machine, which is not the machine being checked.
        logging.getLogger("hotseat_engine.loading.prepare").setLevel(logging.ERROR)

    def check(self, spec: ModelServerSpec) -> Iterator[Finding]:
        """With a list of models, it gives each entry's findings in turn, and then those about them all."""
        if not spec.models:
            ((findings, _),) = self._check_alike([spec], shares_device=False)
            yield from findings
            return
        alike: dict[str, dict[str, ModelServerSpec]] = {}
        for entry in spec.models:
            single = spec.for_entry(entry)
            alike.setdefault(_loading_key(single), {})[entry.name] = single
        results: dict[str, tuple[list[Finding], Sized | None]] = {}
        for group in alike.values():
            results |= dict(zip(group, self._check_alike([*group.values()], shares_device=True), strict=True))
        for entry in spec.models:
            yield from (replace(finding, entry=entry.name) for finding in results[entry.name][0])
        known = {name: sized for name, (_, sized) in results.items() if sized}
        yield from check_sharing(spec, known, self.gpus, memory_limit(spec) or self.memory_limit)

    def _check_alike(
        self, specs: Sequence[ModelServerSpec], shares_device: bool
    ) -> Iterator[tuple[list[Finding], Sized | None]]:
        """Each spec's findings, and its size if that is known. They have one `_loading_key`, so one model is read."""
        first = specs[0]
        on_gpu = first.engine.device == "cuda" or (first.engine.device == "auto" and count_gpus(first) != 0)
        try:
            model, notes = self._model_here(first)
            preview = self._outlines.preview(model, first.engine, on_gpu)
            dry_run = preview.prepared and DryRun(preview.prepared, first)
        except (_OnlyInPodError, ModelError) as error:
            yield from (([_why_unread(error, first)], None) for _ in specs)
            return
        is_template_unread = model.chat_template == NO_CHAT_TEMPLATE != first.only_model.chat_template
        prepared, memory = preview.prepared, memory_limit(first) or self.memory_limit

        @functools.cache
        def size(adapter_bytes: int) -> tuple[list[Finding], Sized]:
            # The Prepared is left out, or a long list would keep every model's tokenizer in memory.
            sized = replace(preview, prepared=None, adapter_bytes=adapter_bytes, shares_device=shares_device)
            findings = fit.on_gpus(sized, self.gpus, memory) if on_gpu else fit.on_cpu(sized, memory)
            return list(findings), Sized(sized, on_gpu)

        for spec in specs:
            checks = [check for check in spec.rollout.checks if not (check.messages and is_template_unread)]
            try:
                if dry_run:
                    dry_run.try_checks(spec, checks)
            except ModelError as error:
                yield [of_error(error)], None
                continue
            adapters = [self._check_adapter(adapter, spec, prepared) for adapter in spec.adapters] if prepared else []
            fits, sized = size(sum(num_bytes for _, num_bytes in adapters))
            about = [Finding("model", _describe(spec.only_model.source, preview)), *notes]
            about += _tool_findings(prepared, spec) if prepared else ()
            yield [*about, *self._caveats(spec, prepared, on_gpu), *fits, *(each for each, _ in adapters)], sized

    def _caveats(self, spec: ModelServerSpec, prepared: Prepared | None, on_gpu: bool) -> Iterator[Finding]:
        yield from self._relative_paths(spec)
        if prepared is None:
            yield unchecked("Its weights are pickles, which have no header. Only its config has been read.")
        elif ignored := prepared.ignored_defaults(spec.server):
            yield Finding("warning", ignored)
        if self.gpus and not on_gpu and spec.engine.device == "auto":
            yield Finding("warning", f"--gpu does not apply, since spec.resources asks for no {GPU}.")

    def _check_adapter(
        self, adapter: AdapterSettings, spec: ModelServerSpec, prepared: Prepared
    ) -> tuple[Finding, int]:
        """The finding, and the adapter's bytes on a rank, or 0 if those are not known."""
        try:
            source = self._source_here(adapter.source, spec)
            here = adapter if source == adapter.source else AdapterSettings(name=adapter.name, source=source)
            if (num_bytes := self._outlines.check_adapter(here, prepared, spec.only_model.allow_pickle)) is None:
                raise _OnlyInPodError("It is a pickle, which has no header.")
        except _OnlyInPodError as error:
            return unchecked(f"Whether the adapter {adapter.name} fits the model is not known. {error}"), 0
        except ModelError as error:
            return of_error(error, f"The adapter {adapter.name} cannot be used. "), 0
        return Finding("adapter", f"{adapter.name} fits the model, and takes {size_text(num_bytes)}"), num_bytes

    def _model_here(self, spec: ModelServerSpec) -> tuple[ModelSettings, list[Finding]]:
        model, notes = spec.only_model, []
        template = model.chat_template
        if template and template != NO_CHAT_TEMPLATE and "{{" not in template and "{%" not in template:
            try:
                template = self._source_here(str(Path(template)), spec)
            except _OnlyInPodError as error:
                template, notes = NO_CHAT_TEMPLATE, [unchecked(f"The chat template has not been read. {error}")]
        changes = {
            "source": self._source_here(model.source, spec),
            "tokenizer": model.tokenizer and self._source_here(model.tokenizer, spec),
            "chat_template": template,
            # Without the flag as well, whoever can propose a manifest could run code with the secrets of CI.
            "trust_remote_code": model.trust_remote_code and self.trust_remote_code,
        }
        return model.model_copy(update=changes), notes

    def _relative_paths(self, spec: ModelServerSpec) -> Iterator[Finding]:
        """Warns of each folder that was read here under a name that means something else in a pod."""
        sources = (spec.only_model.source, spec.only_model.tokenizer, *(adapter.source for adapter in spec.adapters))
        for source in filter(None, sources if _is_for_cluster(spec) else ()):
            is_relative = local_folder(source) and not (split_pvc_source(source) or Path(source).is_absolute())
            if is_relative and not self._copy_of(source):
                advice = "Write pvc://CLAIM/FOLDER or the absolute path in the pods."
                yield Finding("warning", f"{source} is a relative path, which names something else in a pod. {advice}")

    def _copy_of(self, source: str) -> str | None:
        """Where --local says that this machine has the source."""
        for prefix, copy in sorted(self.copies, reverse=True):
            if f"{source}/".startswith(f"{prefix}/"):
                return f"{copy}{source.removeprefix(prefix)}"
        return None

    def _source_here(self, source: str, spec: ModelServerSpec) -> str:
        """Translates a source as a pod sees it into the source that this machine can read."""
        if copy := self._copy_of(source):
            return copy
        if pvc := split_pvc_source(source):
            if not os.path.exists(folder := str(local_folder(source))):  # noqa: PTH110 (Path.exists can raise)
                advice = f"If this machine has a copy, give --local pvc://{pvc[0]}=FOLDER."
                raise _OnlyInPodError(f"Only a pod can read the PVC of {source}. {advice}")
            return folder
        if source.startswith("/") and not os.path.exists(source):  # noqa: PTH110
            raise _OnlyInPodError(f"{source} is not on this machine. If it is in the pods, give a copy with --local.")
        variable = "AWS_ENDPOINT_URL" if is_s3(source) else None if local_folder(source) else "HF_ENDPOINT"
        # The manifest's endpoint must not get this machine's credentials, and the default endpoint has other files.
        if variable and variable not in os.environ and any(each.get("name") == variable for each in spec.pod.env):
            raise _OnlyInPodError(f"The pods have their own {variable} for {source}. Set that variable here too.")
        return source


def _tool_findings(prepared: Prepared, spec: ModelServerSpec) -> Iterator[Finding]:
    if formats := formats_for_tools(prepared.tokenizer, spec.server):
        yield Finding("tools", formats.describe())
        if warning := formats.warning():
            yield Finding("warning", warning)


def _loading_key(spec: ModelServerSpec) -> str:
    """Equal for entries that differ only in their names, adapters and checks."""
    model = spec.only_model.model_dump_json(exclude_unset=True, exclude={"aliases"})
    return model + spec.engine.model_dump_json(exclude_unset=True)


def _why_unread(error: _OnlyInPodError | ModelError, spec: ModelServerSpec) -> Finding:
    if isinstance(error, _OnlyInPodError):
        return unchecked(f"Whether the model is supported and fits is not known. {error}")
    if spec.only_model.trust_remote_code and isinstance(error, UntrustedCodeError):
        return unchecked("The model needs its own Python code, which is run here only with --trust-remote-code.")
    return of_error(error)


def _is_for_cluster(spec: ModelServerSpec) -> bool:
    """Whether the spec has a setting that does nothing under `hotseat serve -f`."""
    return bool(
        spec.model_fields_set & {"replicas", "resources", "image", "pod", "credentials"} or spec.cache.claim_name
    )


def _describe(source: str, preview: Preview) -> str:
    config = preview.config
    how = "" if config.native else " as its transformers code"
    kind = "reranker, " if config.reranks else "embedding model, " if config.pooling else ""
    count = config.num_parameters()
    parameters = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    at = f" at {preview.commit[:12]}" if preview.commit else ""
    return f"{source}{at} is supported: {kind}{config.family}{how}, {parameters} parameters"
