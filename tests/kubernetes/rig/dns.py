"""Answers for headless services, by which Ray's workers find their head. It forwards nothing."""

import socket
import socketserver
import struct
import threading

from tests.kubernetes.rig import layout
from tests.kubernetes.rig.kubectl import kubectl

_SUFFIX = ["default", "svc", "cluster", "local"]
_ANSWERED, _NO_SUCH_NAME, _A = 0x8580, 0x8583, b"\0\1"


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        query, reply = self.request
        labels, end = [], 12
        while size := query[end]:
            labels.append(query[end + 1 : end + 1 + size].decode())
            end += size + 1
        addresses = _addresses(labels[0]) if labels[1:] == _SUFFIX else []
        wanted = addresses if query[end + 1 : end + 3] == _A else []
        header = query[:2] + struct.pack("!5H", _ANSWERED if addresses else _NO_SUCH_NAME, 1, len(wanted), 0, 0)
        records = (struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address) for address in wanted)
        reply.sendto(header + query[12 : end + 5] + b"".join(records), self.client_address)


def _addresses(service):
    path = "jsonpath={.items[*].endpoints[*].addresses[*]}"
    return kubectl("get", "endpointslices", f"--selector=kubernetes.io/service-name={service}", "-o", path).split()


def serve():
    server = socketserver.ThreadingUDPServer((layout.GATEWAY, 53), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
