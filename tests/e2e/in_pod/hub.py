"""Enough of the Hugging Face Hub to download from: the model test/NAME is the subfolder NAME of the given folder.

While that folder has a file named `down`, every answer is 503. The model test/gated needs the token hf_test, and
test/stuck is never answered for.
"""

import hashlib
import json
import re
import shutil
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def sha1(text):
    return hashlib.sha1(str(text).encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        root = Path(sys.argv[1])
        route = re.match(r"(?:/api/models)?/test/([\w-]+)(?:/(revision|tree|resolve)/\w+(?:/([\w.-]+))?)?", self.path)
        if (root / "down").exists():
            return self.send_json(503, {"error": "Service unavailable"})
        if route and route[1] == "stuck":
            return time.sleep(60)
        if route and route[1] == "gated" and self.headers.get("Authorization") != "Bearer hf_test":
            return self.send_json(401, {"error": "Access is restricted"}, {"X-Error-Code": "GatedRepo"})
        if not route or not (root / route[1]).is_dir():
            return self.send_json(404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"})
        name, action, file_name = route.groups()
        sizes = {file.name: file.stat().st_size for file in (root / name).iterdir() if file.is_file()}
        if action == "tree":
            tree = [{"type": "file", "path": f, "size": size, "oid": sha1((name, f))} for f, size in sizes.items()]
            return self.send_json(200, tree)
        if action != "resolve":
            siblings = [{"rfilename": f, "size": size, "blobId": sha1((name, f))} for f, size in sizes.items()]
            return self.send_json(200, {"id": f"test/{name}", "sha": sha1(name), "siblings": siblings})
        headers = {"X-Repo-Commit": sha1(name)}
        if file_name not in sizes:
            return self.send_json(404, {"error": "Entry not found"}, headers | {"X-Error-Code": "EntryNotFound"})
        self.send_head(200, headers | {"ETag": f'"{sha1((name, file_name))}"', "Content-Length": sizes[file_name]})
        if self.command == "GET":
            with (root / name / file_name).open("rb") as file:
                shutil.copyfileobj(file, self.wfile, 2**20)
        return None

    do_HEAD = do_GET

    def send_head(self, code, headers):
        self.send_response(code)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def send_json(self, code, value, headers=None):
        body = json.dumps(value).encode()
        self.send_head(code, {"Content-Type": "application/json", "Content-Length": len(body)} | (headers or {}))
        if self.command == "GET":
            self.wfile.write(body)


if __name__ == "__main__":
    ThreadingHTTPServer(("0.0.0.0", 8080), Hub).serve_forever()
