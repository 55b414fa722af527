"""A loopback HTTP server that answers, or fails, as it is told to."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def faulty(answer, tls=None):
    """`answer` gets the handler, with its `body`, and gives a status, content and headers. None hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (reply := answer(self)) is None:
                return
            status, content, *headers = reply
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | dict(*headers)).items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):  # A client may hang up once it has seen the status.
                self.wfile.write(content)

        do_CONNECT = do_GET = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
