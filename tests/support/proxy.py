"""An HTTP proxy on loopback that makes faults on request. With no upstream, it is a scripted server."""

import http.client
import json
import socket
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

_HOP_HEADERS = {"connection", "content-length", "host", "transfer-encoding", "date", "server"}

# As recorded from SkyPilot 0.14.1.
SHUTTING_DOWN = {"detail": "Server is shutting down, please try again later."}
FROM_SKYPILOT = {"X-Skypilot-Request-ID": "00000000-0000-4000-8000-000000000000"}


class Exchange(BaseHTTPRequestHandler):
    """One request, and the things that a fault can do with it."""

    protocol_version = "HTTP/1.1"

    def _handle(self):
        self.close_connection = True
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.route = urlsplit(self.path).path
        with suppress(OSError, http.client.HTTPException):
            self.server.proxy._serve(self)

    do_GET = do_POST = _handle

    def log_message(self, *args):
        pass

    def json(self):
        return json.loads(self.body)

    def reply(self, status, body="", headers=None):
        kind = "text/html" if isinstance(body, str) else "application/json"
        data = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
        self._start(status, {"Content-Type": kind, "Content-Length": len(data), **(headers or {})})
        self.wfile.write(data)

    def forward(self, cut_after=None):
        """Pass the request on and stream the reply back, breaking off after `cut_after` bytes."""
        with closing(self._upstream()) as upstream:
            response = upstream.getresponse()
            headers = {name: value for name, value in response.getheaders() if name.lower() not in _HOP_HEADERS}
            self._start(response.status, {**headers, "Transfer-Encoding": "chunked"})
            sent = 0
            while chunk := response.read1(65536):
                self.wfile.write(b"%x\r\n" % len(chunk))
                if cut_after is not None and sent + len(chunk) > cut_after:
                    self.wfile.write(chunk[: cut_after - sent])
                    return
                self.wfile.write(chunk + b"\r\n")
                sent += len(chunk)
            self.wfile.write(b"0\r\n\r\n")

    def deliver(self):
        """Pass the request on, and keep the reply from the client."""
        with closing(self._upstream()) as upstream:
            response = upstream.getresponse()
            response.body = response.read()
            return response

    def hang_up(self):
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()

    def _upstream(self):
        connection = http.client.HTTPConnection(urlsplit(self.server.proxy.upstream).netloc, timeout=300)
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _HOP_HEADERS}
        connection.request(self.command, self.path, self.body or None, headers)
        return connection


class Faults:
    def __init__(self):
        self.seen, self._faults, self._gates, self._lock = [], [], [], threading.Lock()

    def on(self, route, action, times=None):
        """Handle `route` (None: any) with `action(exchange)`, `times` times or until `heal`. The first match wins."""
        self._faults.append([route, action, times])

    def hold(self, route, deliver=False):
        """Keep the next request, or with `deliver` only its reply, until `release`. `arrived` says when it has come."""
        gate = SimpleNamespace(arrived=threading.Event(), release=threading.Event(), exchange=None)

        def wait(exchange):
            if deliver:
                exchange.deliver()
            gate.exchange = exchange
            gate.arrived.set()
            gate.release.wait(400)
            exchange.hang_up()

        self._gates.append(gate)
        self.on(route, wait, times=1)
        return gate

    def heal(self):
        for gate in self._gates:
            gate.release.set()
        self._faults = []

    def count(self, route):
        return sum(exchange.route == route for exchange in self.seen)

    def _action(self, exchange):
        with self._lock:
            self.seen.append(exchange)
            fault = next((f for f in self._faults if f[0] in (None, exchange.route) and f[2] != 0), None)
            if fault and fault[2]:
                fault[2] -= 1
        return fault and fault[1]


class Proxy(Faults):
    def __init__(self, upstream=None, tls=None):
        super().__init__()
        self.upstream, self.admits, self.refusals = upstream, lambda exchange: True, 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Exchange)
        self._server.proxy = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.heal()
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, exchange):
        if not self.admits(exchange):
            self.refusals += 1
            exchange.reply(401, {"detail": "Invalid or expired token"})
        elif action := self._action(exchange):
            action(exchange)
        elif self.upstream:
            exchange.forward()
        else:
            exchange.reply(404, "<h1>Not Found</h1>")
