"""Counts responses by route and status, and by the revision that gave them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import product

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from prometheus_client.core import CounterMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotseat_server.http.record import HUNG_UP, PROBE_PATHS, RequestRecord

MAX_REMEMBERED = 8
"""Series are kept for this many of a model's latest revisions, and for as many of the latest model names."""

_UNMATCHED_ROUTE = "unmatched"
_SEVERAL_ADAPTERS = "(several)"
# rate() cannot see a series' first sample, so the routes that run the model start at 0 for these statuses.
_EXPECTED_STATUSES = (200, 400, 401, 403, 404, 408, 413, 429, HUNG_UP, 500, 503)


@dataclass
class _RevisionCounts:
    model_name: str
    adapters: Collection[str]
    counts: Counter[tuple[str, str, int]] = field(default_factory=Counter)
    """By adapter, route and status."""


class ResponseCounts:
    def __init__(self, current_name: Callable[[], str]) -> None:
        """`current_name` gives the model_name of a response that no model had a part in, such as a 401."""
        self.model_paths: Collection[str] = ()
        self._current_name = current_name
        self._counts: Counter[tuple[str, str, int]] = Counter()
        # By model_name and revision id, with the latest at the end. Two entries of a list may have the same revision.
        self._revisions: dict[str, dict[str, _RevisionCounts]] = {}

    def add_revision(self, revision: str, model_name: str, adapters: Collection[str]) -> None:
        """Makes it the model's latest revision, and forgets the oldest if there are too many."""
        revisions = self._revisions.pop(model_name, {})
        revisions[revision] = revisions.pop(revision, _RevisionCounts(model_name, adapters))
        self._revisions[model_name] = dict(list(revisions.items())[-MAX_REMEMBERED:])

    def keep_only(self, model_names: Collection[str]) -> None:
        self._counts = Counter({key: count for key, count in self._counts.items() if key[0] in model_names})
        self._revisions = {name: each for name, each in self._revisions.items() if name in model_names}

    def count(self, route: str, status: int, record: RequestRecord) -> None:
        entry = str(record.facts.get("entry", ""))
        revision = self._find(entry, str(record.facts["revision"])) if "revision" in record.facts else None
        self._counts[revision.model_name if revision else entry or self._current_name(), route, status] += 1
        if revision is not None:
            # Each prompt of a request may have its own adapter, and clients could make countless combinations.
            adapter = str(record.facts.get("adapter", ""))
            adapter = adapter if adapter in ("", *revision.adapters) else _SEVERAL_ADAPTERS
            # Successes start at 0 with the first failure, so that increase() sees the first success after it.
            revision.counts.setdefault((adapter, route, 200), 0)
            revision.counts[adapter, route, status] += 1

    def collect(self, active_names: Collection[str]) -> Iterator[Metric]:
        """Only the current name and `active_names` get series at 0, since each takes dozens."""
        zeros = dict.fromkeys(product([self._current_name(), *active_names], self.model_paths, _EXPECTED_STATUSES), 0)
        family = CounterMetricFamily("hotseat_responses", "Responses.", labels=("model_name", "route", "status"))
        for (model_name, route, status), count in (zeros | self._counts).items():
            family.add_metric((model_name, route, str(status)), count)
        yield family
        labels = ("model_name", "revision", "adapter", "route", "status")
        family = CounterMetricFamily("hotseat_revision_responses", "Responses that a revision gave.", labels=labels)
        for name, revision in (pair for revisions in self._revisions.values() for pair in revisions.items()):
            for (adapter, route, status), count in revision.counts.items():
                family.add_metric((revision.model_name, name, adapter, route, str(status)), count)
        yield family

    def _find(self, entry: str, revision: str) -> _RevisionCounts | None:
        """Only a host with several models names the entry. In any other, the revision tells the model."""
        candidates = [self._revisions.get(entry, {})] if entry else reversed(self._revisions.values())
        return next((revisions[revision] for revisions in candidates if revision in revisions), None)


class CountResponses:
    """Middleware. It finds the route itself, since a request may be refused before it reaches the router."""

    def __init__(self, app: ASGIApp, routes: FastAPI, counts: ResponseCounts, model_paths: Collection[str]) -> None:
        """`model_paths` are the routes that run the model."""
        self._app, self._counts = app, counts
        counts.model_paths = model_paths
        self._patterns = {each.path_format: each.path_regex for each in iter_route_contexts(routes.routes)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record, status, is_complete = RequestRecord.of(scope), HUNG_UP, False
        # Probes and a browser's preflight requests succeed whatever the model does, and would dilute the error rate.
        if record.path in PROBE_PATHS or scope["method"] == "OPTIONS":
            return await self._app(scope, receive, send)

        async def watch(message: Message) -> None:
            nonlocal status, is_complete
            if message["type"] == "http.response.start":
                status = message["status"]
            else:
                is_complete = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            if not is_complete:
                status = record.error_status or 500
            raise
        finally:
            if status < 400:
                # A stream has sent its 200 before it fails, or before its client hangs up.
                status = record.error_status or (status if is_complete else HUNG_UP)
            record.route, record.outcome = self._route(record.path), status
            self._counts.count(record.route or _UNMATCHED_ROUTE, status, record)

    def _route(self, path: str) -> str | None:
        if path in self._patterns:
            return path
        return next((str(route) for route, pattern in self._patterns.items() if pattern.match(path)), None)
