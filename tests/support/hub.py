"""A hub on loopback that can fail on demand. It has one model, `org/tiny`."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class FaultyHub:
    def __init__(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.commit = COMMIT
        self.claimed_sizes = {}
        self.refusal = None
        """The status and X-Error-Code to answer everything with."""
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
        threading.Thread(target=self._server.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *error):
        self.flowing.set()
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request):
        if "org/tiny" in request.path:
            self.tokens.add(request.headers["Authorization"])
        path = request.path.partition("?")[0]
        name, body, status, headers = path.rpartition("/")[2], b"", 200, {"X-Repo-Commit": self.commit}
        if self.refusal:
            status, headers = self.refusal[0], {"X-Error-Code": self.refusal[1]}
        elif path.startswith("/api/models/org/tiny"):
            siblings = [{"rfilename": name} for name in self.files]
            body = json.dumps({"id": "org/tiny", "sha": self.commit, "siblings": siblings}).encode()
        elif path.startswith("/org/tiny/resolve/") and name in self.files:
            body = self.files[name]
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
        else:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        request.send_response(status)
        for header in (headers | {"Content-Length": self.claimed_sizes.get(name, len(body))}).items():
            request.send_header(*header)
        request.end_headers()
        if request.command == "GET":
            self.downloaded.append(name)
            request.wfile.write(body[: len(body) // 2])
            if name.endswith(".safetensors"):
                self.flowing.wait()
            try:
                request.wfile.write(body[len(body) // 2 :])
            except ConnectionError:
                return
