"""A StatsD listener on loopback. It reads tags in InfluxDB's form."""

import socketserver
import threading
from collections import defaultdict


class StatsD(socketserver.UDPServer):
    def __init__(self):
        self._received = []
        super().__init__(
            ("127.0.0.1", 0), lambda request, *rest: self._received.extend(request[0].decode().split("\n"))
        )
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def settings(self):
        """Airflow's section [metrics], to send the provider's metrics here."""
        address = {"statsd_host": "127.0.0.1", "statsd_port": self.server_address[1]}
        return {"statsd_on": True, "statsd_influxdb_enabled": True, "metrics_allow_list": "skypilot", **address}

    def of(self, dag_id):
        """The values of each metric with that DAG's tag, or with None of those that have no tag."""
        found = defaultdict(list)
        for line in self._received:
            key, _, value = line.rpartition(":")
            name, *tags = key.split(",")
            if dict(tag.split("=") for tag in tags).get("dag_id") == dag_id:
                found[name.removeprefix("airflow.skypilot.")].append(float(value.partition("|")[0]))
        return dict(found)

    def close(self):
        self.shutdown()
        self.server_close()
