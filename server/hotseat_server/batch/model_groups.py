"""Shares a batch out among the entries of spec.models.

All requests are known at the start, so the models need not share the device. Each is loaded once, alone, with as large
a KV cache as fits.
"""

import json
import uuid

import httpx

from hotseat_server.batch.answers import Answer
from hotseat_server.batch.requests import BatchRequest, encode_body
from hotseat_server.http.errors import unknown_model
from hotseat_spec.assignment import Assignment
from hotseat_spec.errors import openai_error


class ModelGroups:
    def __init__(self, assignment: Assignment) -> None:
        self.assignments = [
            # Each line gets the embedding model that it names, so no index is in danger.
            assignment.for_entry(entry.model_copy(update={"allow_embedding_change": True}))
            for entry in assignment.models
        ]
        self._indexes: dict[str, int] = {}
        """By the names that /v1/models would list."""
        prefixed: dict[str, int] = {}
        for index, entry in enumerate(assignment.models):
            bases, adapters = (entry.name, *entry.wanted.model.aliases), [each.name for each in entry.wanted.adapters]
            self._indexes |= dict.fromkeys((*bases, *adapters), index)
            prefixed |= {f"{base}:{adapter}": index for base in bases for adapter in adapters}
        self._all_indexes = prefixed | self._indexes | {"": 0}
        # The ModelServer's name stands for the first entry, which does not know that name when it serves alone.
        first, server = assignment.models[0], assignment.name
        renamed = {server: first.name} | {f"{server}:{each.name}": each.name for each in first.wanted.adapters}
        self._renamed = {old: new for old, new in renamed.items() if server and old not in self._all_indexes}

    def index_of(self, name: str) -> int | None:
        """The place in `assignments` of the model that answers to this name."""
        return self._all_indexes.get(self._renamed.get(name, name))

    def addressed(self, request: BatchRequest) -> BatchRequest:
        """The request, with a name that its model answers to."""
        if (name := self._renamed.get(request.model)) is None:
            return request
        return request._replace(body=encode_body(json.loads(request.body) | {"model": name}))

    async def refuse(self, request: BatchRequest) -> Answer:
        """What a server with all the models answers to a name that none of them has."""
        error = unknown_model(request.model, self._indexes)
        return Answer(
            httpx.Response(error.status, json=openai_error(error), headers={"x-request-id": uuid.uuid4().hex})
        )
