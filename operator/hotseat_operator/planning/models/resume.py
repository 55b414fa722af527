"""Makes each entry's rollout from the spec and from what the status remembers."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from hotseat_operator.planning.entry import EntryRollout
from hotseat_operator.planning.failures import claim_not_found
from hotseat_operator.planning.observed import Observed
from hotseat_operator.workloads import names, templates
from hotseat_spec.assignment import Revision
from hotseat_spec.server_status import RevisionStatus
from hotseat_spec.settings import ModelEntry, ModelServerSpec, ModelSettings
from hotseat_spec.status import EntryStatus, ModelServerStatus, Template

# These are the settings that can decide whether a model passes. An edit of any other retries nothing.
_RETRIED_BY = {
    **dict.fromkeys(("model", "adapters", "engine", "cache", "credentials", "resources", "image", "pod"), True),
    "rollout": {"strategy", "checks", "load_timeout", "switch_timeout", "nonce", "allow_embedding_change"},
    "server": {"tool_call_parser", "reasoning_parser", "step_timeout"},
}


def entries(
    spec: ModelServerSpec, status: ModelServerStatus, observed: Observed, *, attempt: int
) -> tuple[EntryRollout, ...]:
    """`attempt` is the first of a new entry."""
    if not spec.models:
        # On the way to spec.model, the old pods keep the last good list, and a failure returns to it.
        return tuple(_frozen(known, known.last_good) for known in status.models if known.last_good)
    known = {each.name: each for each in status.models}
    listed, taken = {entry.name for entry in spec.models}, {name for entry in spec.models for name in entry.names}
    removed = [each for each in status.models if each.name not in listed]
    single = status.last_good.revision if status.last_good and not status.last_good.is_list else None
    heir = _heir(spec, single) if single else None
    found = []
    for entry in spec.models:
        alone = spec.for_entry(entry)
        wanted = Revision.of(alone)
        memory = known.get(entry.name) or _renamed(entry, wanted, removed, attempt)
        rollout = _resume(entry, alone, wanted, memory or EntryStatus(name=entry.name, attempt=attempt - 1), observed)
        if single and entry is heir:
            rollout = _inherit(rollout, single, status)
        is_essential = single is not None and (entry is heir or entry is spec.models[0])
        previous = _without_aliases(rollout.previous, taken.difference(entry.names))
        found.append(replace(rollout, replaces_single_model=is_essential, previous=previous))
    return tuple(found)


def claims(entries: Iterable[EntryRollout], observed: Observed) -> tuple[str, ...]:
    """What the pods must mount. A new template outlives an entry's failure, so it has the last good claims too."""
    revisions = (revision for entry in entries for revision in (entry.wanted, entry.last_good) if revision)
    needed = {pvc for revision in revisions for pvc in templates.revision_pvcs(revision)}
    return tuple(sorted(needed.difference(observed.missing_pvcs)))


def on_template(entries: Iterable[EntryRollout], template: Template) -> tuple[EntryRollout, ...]:
    mounted = set(template.claims)
    return tuple(replace(entry, is_mounted=templates.revision_pvcs(entry.wanted) <= mounted) for entry in entries)


def with_commits(revision: Revision, candidates: Iterable[Revision | RevisionStatus | None]) -> Revision:
    """Adds the commits of the first candidate that has resolved the revision, so that all pods load the same files."""
    for known in candidates:
        if known and known.id == revision.id and (known.commit or known.adapter_commits):
            return revision.pinned(known.commit, known.adapter_commits or {})
    return revision


def _resume(
    entry: ModelEntry, alone: ModelServerSpec, wanted: Revision, known: EntryStatus, observed: Observed
) -> EntryRollout:
    fields = alone.model_dump(mode="json", exclude_unset=True, include=_RETRIED_BY)  # type: ignore[arg-type]
    spec_hash = names.digest({name: value for name, value in fields.items() if value})
    edited = spec_hash != known.spec_hash

    def resolved() -> Iterator[Revision | RevisionStatus | None]:
        yield known.last_good
        # A retry resolves the branch again, since its commit may be what failed.
        yield None if edited and known.failure else known.wanted
        yield from (model.serving for pod in observed.replicas if (model := pod.models.get(entry.name)))

    wanted = with_commits(wanted, resolved())
    missing = min(templates.revision_pvcs(wanted).intersection(observed.missing_pvcs), default=None)
    return EntryRollout(
        name=entry.name,
        spec_hash=spec_hash,
        attempt=known.attempt + edited,
        wanted=wanted,
        last_good=wanted if known.last_good and known.last_good.id == wanted.id else known.last_good,
        failure=None if edited else known.failure,
        previous=known.previous,
        vector_space=known.vector_space,
        capabilities=known.capabilities,
        is_broken=known.is_broken,
        home=known.home,
        switches=() if edited else known.switches,
        pinned=entry.pinned,
        checks=entry.checks,
        allow_embedding_change=alone.rollout.allow_embedding_change,
        missing_pvc=claim_not_found(missing, observed) if missing else None,
    )


def _frozen(known: EntryStatus, last_good: Revision) -> EntryRollout:
    return EntryRollout(
        name=known.name,
        spec_hash=None,
        attempt=known.attempt,
        wanted=last_good,
        last_good=last_good,
        previous=known.previous,
        vector_space=known.vector_space,
        capabilities=known.capabilities,
        is_broken=known.is_broken,
        home=known.home,
        pinned=known.pinned,
    )


def _renamed(entry: ModelEntry, wanted: Revision, removed: list[EntryStatus], attempt: int) -> EntryStatus | None:
    """Takes from `removed` the entry that had this revision, or whose name is now an alias of this entry."""
    for old in removed:
        if old.last_good and (old.name in entry.aliases or old.last_good.id == wanted.id):
            removed.remove(old)
            previous = old.previous
            if old.name in entry.aliases:
                # The last good revision lacks the alias, and the old name must answer while that revision serves.
                previous = ModelSettings(source=old.last_good.model.source, aliases=(old.name,))
            return old.model_copy(update={"previous": previous, "spec_hash": None, "attempt": attempt - 1})
    return None


def _heir(spec: ModelServerSpec, single: Revision) -> ModelEntry:
    """The entry that goes on with the last good spec.model."""
    return next((entry for entry in spec.models if entry.source == single.model.source), spec.models[0])


def _inherit(entry: EntryRollout, single: Revision, status: ModelServerStatus) -> EntryRollout:
    """Hands on the names that clients use, the commit, and what guards the users' indexes."""
    model = single.model
    return replace(
        entry,
        wanted=with_commits(entry.wanted, [single]),
        previous=ModelSettings(source=model.source, aliases=(model.source, *model.aliases)),
        vector_space=status.vector_space,
        capabilities=status.capabilities,
    )


def _without_aliases(previous: ModelSettings | None, taken: set[str]) -> ModelSettings | None:
    """An earlier name stops answering once the spec gives it to another entry."""
    if previous is None or taken.isdisjoint(previous.aliases):
        return previous
    return previous.model_copy(update={"aliases": tuple(alias for alias in previous.aliases if alias not in taken)})
