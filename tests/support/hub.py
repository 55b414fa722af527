"""A hub on loopback that can fail on demand. It has one model, `org/tiny`."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class FaultyHub:
    def __init__(self, folder):
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.commit = COMMIT
        self.claimed_sizes = {}
        self.refusal = None
        """The status and X-Error-Code to answer everything with."""
        self.interfere = lambda request: None
        """Sees each request for the model. It may give a status and headers to answer with."""
        self.send = None
        """If set, it is given the request and the weights' bytes, and writes them as it likes."""
        self.takes_ranges = False
        self.requests = []
        self.downloaded = []
        self.tokens = set()
        self.flowing = threading.Event()
        """Cleared, weights stop halfway."""
        self.flowing.set()
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                hub._answer(self)

            do_HEAD = do_GET

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *error):
        self.flowing.set()
        self._server.shutdown()
        self._server.server_close()

    def use(self, monkeypatch):
        """Points this process at the hub."""
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {"ENDPOINT": self.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        return self

    def _answer(self, request):
        if "org/tiny" in request.path:
            self.tokens.add(request.headers["Authorization"])
            self.requests.append(request)
        path = request.path.partition("?")[0]
        name, body, status, headers = path.split("/", 5)[-1], b"", 200, {"X-Repo-Commit": self.commit}
        if self.refusal:
            status, headers = self.refusal[0], {"X-Error-Code": self.refusal[1]}
        elif "org/tiny" in path and (answer := self.interfere(request)):
            status, headers = answer
        elif path.startswith("/api/models/org/tiny"):
            siblings = [{"rfilename": name} for name in self.files]
            body = json.dumps({"id": "org/tiny", "sha": self.commit, "siblings": siblings}).encode()
        elif path.startswith("/org/tiny/resolve/") and name in self.files:
            body = self.files[name]
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
            if self.takes_ranges and (span := request.headers["Range"]):
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
                status, body = 206, body[first : last + 1]
        else:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        request.send_response(status)
        for header in (headers | {"Content-Length": self.claimed_sizes.get(name, len(body))}).items():
            request.send_header(*header)
        request.end_headers()
        if request.command == "GET":
            self.downloaded.append(name)
            if self.send and body and name.endswith(".safetensors"):
                with suppress(ConnectionError):
                    self.send(request, body)
                return
            request.wfile.write(body[: len(body) // 2])
            if name.endswith(".safetensors"):
                self.flowing.wait()
            try:
                request.wfile.write(body[len(body) // 2 :])
            except ConnectionError:
                return
