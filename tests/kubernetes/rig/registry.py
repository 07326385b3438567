"""A container registry that only reads. It has `pause`, and `node` under any name that starts so, with the tag 1."""

import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.kubernetes.rig import layout
from tests.kubernetes.rig.images import MANIFEST

_PATH = re.compile(r"/v2/((node|pause)[\w-]*)/(manifests|blobs)/(1|sha256:\w+)")


def serve(images):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not (found := _PATH.fullmatch(self.path)):
                return self.send_error(404)
            repository, image, kind, reference = found.groups()
            if (layout.REGISTRY_DOWN / repository).exists():
                return self.send_error(503)
            blob = (images / (image if reference == "1" else reference)).resolve()
            self.send_response(200)
            self.send_header("Content-Type", MANIFEST if kind == "manifests" else "application/octet-stream")
            self.send_header("Content-Length", blob.stat().st_size)
            self.send_header("Docker-Content-Digest", blob.name)
            self.end_headers()
            if self.command == "GET":
                with blob.open("rb") as file:
                    shutil.copyfileobj(file, self.wfile, 1 << 20)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            """Log nothing."""

    layout.REGISTRY_DOWN.mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", layout.REGISTRY_PORT), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
