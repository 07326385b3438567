"""The cloud: it runs, lists, stops and terminates nodes for whoever calls it over XML-RPC, and makes faults for tests.

Its callers are SkyPilot's API server, the jobs controller, and skylets that stop their own cluster.
"""

import itertools
import socketserver
import threading
import time
from xmlrpc.server import SimpleXMLRPCServer

from tests.stock.rig.node import Node
from tests.stock.rig.plugin import layout


class Cloud:
    def __init__(self):
        self._nodes, self._delays = [], {}
        self._numbers, self._lock = itertools.count(), threading.Lock()

    def run(self, cluster, count, public_key):
        """Bring a cluster to `count` running nodes. Return the names of those resumed, and of those created."""
        began = time.monotonic()
        while any(part in cluster and time.monotonic() < began + delay for part, delay in self._delays.copy().items()):
            time.sleep(0.2)
        with self._lock:
            present = self._of(cluster)
            resumed = [node for node in present if not node.running]
            missing = sorted(set(range(count)) - {node.rank for node in present})
            created = [Node(cluster, rank, self._free_number(), public_key) for rank in missing]
            self._nodes += created
            for node in resumed + created:
                node.boot()
        return [[node.name for node in nodes] for nodes in (resumed, created)]

    def nodes(self, cluster):
        """A cluster's nodes, head first."""
        return [node.describe() for node in self._of(cluster)]

    def stop(self, cluster, workers_only=False):
        with self._lock:
            for node in self._of(cluster, workers_only):
                node.halt()

    def terminate(self, cluster, workers_only=False):
        with self._lock:
            for node in self._of(cluster, workers_only):
                self._nodes.remove(node)
                node.destroy()

    # For tests

    def clusters(self):
        return sorted({node.cluster for node in self._nodes})

    def delay(self, part, seconds):
        """Make provisioning take this long for clusters with `part` in their name. It also applies to those waiting."""
        self._delays[part] = seconds

    def set_reachable(self, cluster, reachable):
        """Drop and refuse a cluster's SSH connections, or accept them again. All else on it runs on."""
        for node in self._of(cluster):
            node.set_reachable(reachable)

    def _of(self, cluster, workers_only=False):
        mine = [node for node in self._nodes if node.cluster == cluster and (node.rank or not workers_only)]
        return sorted(mine, key=lambda node: node.rank)

    def _free_number(self):
        """Addresses come round again as late as they can, since SSH keeps connections to them."""
        taken = {node.number for node in self._nodes}
        return next(number for each in self._numbers if (number := 2 + each % layout.MOST_NODES) not in taken)


class _Server(socketserver.ThreadingMixIn, SimpleXMLRPCServer):
    daemon_threads = True
    request_queue_size = 128


def serve():
    server = _Server(("127.0.0.1", layout.CLOUD_PORT), logRequests=False, allow_none=True)
    server.register_instance(Cloud())
    threading.Thread(target=server.serve_forever, daemon=True).start()
