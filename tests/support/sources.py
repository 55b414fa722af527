"""Fetches a source as preparing does, and puts faults between it and a real S3 server."""

import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import pytest

from hotseat_engine import ModelError
from hotseat_engine.loading.prepare import fetch_remote
from hotseat_engine.loading.sources.download import FetchJob
from hotseat_engine.spec.prepared import no_progress
from tests.support.faulty import faulty

WEIGHTS = "model.safetensors"


def fetch(source, cache, report=no_progress):
    return fetch_remote(source, None, None, FetchJob(cache=cache, report=report))[0]


def failure(call, *arguments, **options):
    with pytest.raises(ModelError) as raised:
        call(*arguments, **options)
    return raised.value


class S3Relay:
    """Has the attributes of a FaultyHub that make faults."""

    def __init__(self, s3):
        self._address = s3.env["AWS_ENDPOINT_URL"].removeprefix("http://")
        self.send, self.requests = None, []
        self.interfere = lambda request: None
        self.flowing = threading.Event()

    @contextmanager
    def used(self, monkeypatch):
        with faulty(self._answer) as url:
            monkeypatch.setenv("AWS_ENDPOINT_URL", url)
            try:
                yield self
            finally:
                self.flowing.set()

    def _answer(self, request):
        self.requests.append(request)
        if reply := self.interfere(request):
            return reply
        connection = HTTPConnection(self._address)
        connection.request("GET", request.path, headers=request.headers)
        answer = connection.getresponse()
        body = answer.read()
        connection.close()
        if not (self.send and request.path.endswith(WEIGHTS)):
            return answer.status, body, answer.getheaders()
        request.send_response(answer.status)
        for header in answer.getheaders():
            request.send_header(*header)
        request.end_headers()
        with suppress(ConnectionError):
            self.send(request, body)
        return None
