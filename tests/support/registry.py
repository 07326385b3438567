"""A container registry on loopback, which asks for a token as Docker Hub does."""

import base64
import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def registry(folder, login=None):
    """Give its host. The image `name:tag` is the file `folder/name/tag`, and a file `busy` means one 429."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            wanted = login and f"Basic {base64.b64encode(login.encode()).decode()}"
            is_known = self.path.startswith("/token?") and self.headers["Authorization"] == wanted
            self.answer(200 if is_known else 401, body=json.dumps({"token": "granted"}).encode())

        def do_HEAD(self):
            path = folder / self.path.removeprefix("/v2/").replace("/manifests", "")
            if self.headers["Authorization"] != "Bearer granted":
                self.answer(401, {"WWW-Authenticate": f'Bearer realm="http://{host}/token",service="tests"'})
            elif (folder / "busy").exists():
                (folder / "busy").unlink()
                self.answer(429)
            elif path.is_file():
                self.answer(200, {"Docker-Content-Digest": f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"})
            else:
                self.answer(404)

        def answer(self, status, headers=None, body=b""):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield host
        finally:
            server.shutdown()
