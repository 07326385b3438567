"""An API server in virtual time, for what takes a real one half an hour. It replies as SkyPilot 0.14.1 does."""

import asyncio
import json
from dataclasses import dataclass, field

import httpx

from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient
from airflow_sky.client.server import Identity, Server, ServerInfo
from airflow_sky.jobs.cost.meter import Meter
from tests.support.virtual_time import Recorder, now

_EMPTY = ("/status", "/jobs/events", "/serve/status", "/enabled_clouds")
_NAMES = {"/jobs/launch": "sky.jobs.launch", "/jobs/pool_apply": "sky.jobs.pool_apply"}


class Failed(Exception):
    """Raise it in a route, with the name of SkyPilot's exception and its message."""


IDLE = Failed("ClusterNotUpError", "No in-progress managed jobs.")
UNREACHABLE = Failed("ClusterNotUpError", "Failed to connect to jobs controller, please try again later.")
NO_CLUSTER = Failed("ClusterDoesNotExist", "Cluster 'sky-jobs-controller-0b12b3cb' does not exist.")


@dataclass
class Stored:
    path: str
    body: dict
    work: asyncio.Task
    sent_at: float = field(default_factory=now)


class Scripted:
    """`routes` maps a path to a result, a `Failed`, or a function of the body that gives either and may be async."""

    def __init__(self, routes, proxy_timeout=None):
        self.routes, self.proxy_timeout = dict.fromkeys(_EMPTY, ()) | routes, proxy_timeout
        self.requests, self.forgotten, self.direct, self.request_log = [], 0, {}, lambda: ""
        self.log, self.status_of_requests = Recorder(), "RUNNING"

    def client(self, secrets=(), workspace=None, url="http://sky.invalid"):
        client = RestClient(Server(url), Identity(workspace=workspace), self.log, Masker(secrets))
        client.link.info = ServerInfo("0.14.1", 62, "us", "us", authenticated=False)
        client.link._http = httpx.AsyncClient(base_url=client.server.url, transport=httpx.MockTransport(self._serve))
        return client

    def sent(self, path):
        return [stored.body for stored in self.requests if stored.path == path]

    def restart(self):
        self.forgotten = len(self.requests)

    async def _serve(self, request):
        await asyncio.sleep(0.1)
        path, params = request.url.path, request.url.params
        if (fault := self.direct.get(path)) and (reply := fault(request)):
            return reply
        if path == "/api/get":
            return await self._get(int(params["request_id"]))
        if path == "/api/status":
            return _reply(200, self._active(params.get("request_ids")))
        if path == "/api/stream":
            return httpx.Response(200, text=self.request_log())
        number = self.store(path, json.loads(request.content or "{}"))
        if path.endswith("logs"):
            [text] = await asyncio.gather(self.requests[number].work, return_exceptions=True)
            return httpx.Response(200, text=text if isinstance(text, str) else "", headers=_headers(number))
        return _reply(200, None, number)

    def store(self, path, body):
        async def work():
            result = self.routes[path](body) if callable(self.routes[path]) else self.routes[path]
            result = await result if asyncio.iscoroutine(result) else result
            if isinstance(result, Failed):
                raise result
            return result

        self.requests.append(Stored(path, body, asyncio.ensure_future(work())))
        return len(self.requests) - 1

    async def _get(self, number):
        if number < self.forgotten:
            return _reply(404, {"detail": "Request not found"})
        work = self.requests[number].work
        if not (await asyncio.wait([work], timeout=self.proxy_timeout))[0]:
            return httpx.Response(504, text="Gateway Timeout")
        if isinstance(work.exception(), Failed):
            error = json.dumps(dict(zip(("type", "message"), work.exception().args, strict=True)))
            return _reply(500, {"detail": {"status": "FAILED", "error": error, "return_value": "null"}})
        return _reply(200, {"status": "SUCCEEDED", "error": "null", "return_value": json.dumps(work.result())})

    def _active(self, wanted):
        return [
            {
                "request_id": str(number),
                "name": _NAMES.get(stored.path, "sky" + stored.path.replace("/", ".")),
                "status": self.status_of_requests,
                "request_body": json.dumps(stored.body),
            }
            for number, stored in enumerate(self.requests)
            if number >= self.forgotten and not stored.work.done() and wanted in (None, str(number))
        ]


def after(seconds, result):
    """A route that takes its time."""
    return lambda body: asyncio.sleep(seconds, result)


def table(*rows):
    return {"jobs": [dict(row) for row in rows], "total": len(rows)}


def controller(status, ever_up=True, name="sky-jobs-controller-0b12b3cb"):
    return {"name": name, "status": status, "cluster_ever_up": ever_up}


def _headers(number):
    return {"X-Skypilot-Request-ID": str(number)}


def _reply(status, body, number=0):
    return httpx.Response(status, content=json.dumps(body), headers=_headers(number))


def meter_of(backend, prices=None):
    """The meter of a backend on an API server."""
    return Meter(backend._client, backend, prices)
