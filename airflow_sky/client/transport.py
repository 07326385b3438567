"""The API server's request model: a POST stores a request, and a GET waits for its result.

Slow is not broken. A request that the server has stored is awaited by its id for as long as the server says that it
is active, which only the caller can limit. ``retry_timeout`` counts only the time in which the server does not say.
"""

from __future__ import annotations

import contextlib
import copy
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import anyio
import httpx

from airflow_sky import __version__
from airflow_sky.client import replies
from airflow_sky.client.impersonation import HEADER, impersonated
from airflow_sky.client.masking import Masker
from airflow_sky.client.progress import LOG_TAIL, Progress
from airflow_sky.client.renewal import Renewal
from airflow_sky.client.retry import DEFAULT_RETRY_TIMEOUT, Log, OutcomeUnknown, Refused, retrying
from airflow_sky.client.server import Identity, Server, ServerInfo
from airflow_sky.errors import SkyAuthError, SkyConfigError, SkyError, SkyProtocolError, SkyVersionError

T = TypeVar("T")
S = TypeVar("S", bound="Transport")

API_VERSION = 62  # SkyPilot 0.14.1
OLDEST_API_VERSION, OLDEST_RELEASE = 50, "0.12.3"

_TIMEOUT = httpx.Timeout(60, connect=10, pool=None)
_LONG_TIMEOUT = httpx.Timeout(120, connect=10, pool=None)  # a quiet log has a heartbeat every 30 s
_UPLOAD_TIMEOUT = httpx.Timeout(600, connect=10, write=120, pool=None)  # the last chunk's reply waits for the unpacking
# The server waits for a result in silence, and proxies cut that off. Past this many seconds we poll in its place.
SLOW_REQUEST = 20.0
QUEUED = ("PENDING", "WAITING")  # a request's statuses while no worker has it
_HEALTH = "/api/health"  # it lets anyone in
_NOT_YET = object()


class Link:
    """The connections to one server, and who we are to it. Clients that differ only in their log can share one."""

    def __init__(self, server: Server, reread: Callable[[], Awaitable[Server]] | None = None) -> None:
        self.server, self._renewal = server, Renewal(server, reread)
        self._http: httpx.AsyncClient | None = None
        self._retired: list[httpx.AsyncClient] = []  # they may still carry a stream
        self.info: ServerInfo | None = None
        self.has_worked = False  # then credentials that are refused have been rotated, and are no mistake

    @property
    def http(self) -> httpx.AsyncClient:
        self._http = self._http or self._connect(self.server)
        return self._http

    async def renew(self, log: Log) -> None:
        """Read the connection again, and use it from now on if it has changed."""
        await self._renewal.renew(log)
        if self._renewal.value != self.server:
            log.info("The connection has changed, and is used as it is now.")
            self._retired += [self._http] if self._http else []
            self.server, self._http, self.info = self._renewal.value, None, None

    async def aclose(self) -> None:
        for http in filter(None, [self._http, *self._retired]):
            await http.aclose()

    @staticmethod
    def _connect(server: Server) -> httpx.AsyncClient:
        headers = {
            "User-Agent": f"airflow-sky/{__version__}",
            "X-SkyPilot-API-Version": str(API_VERSION),
            "X-SkyPilot-Version": f"airflow-sky {__version__}",
        }
        if server.authorization:
            headers["Authorization"] = server.authorization
        return httpx.AsyncClient(
            base_url=server.url,
            headers=headers,
            verify=_trust(server),
            timeout=_TIMEOUT,
            # Shorter than uvicorn's 5 s, so that a launch is not sent on a connection that is being closed.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=3),
        )


class Transport:
    """Makes requests to an API server as one user. It belongs to one event loop. Close it with `aclose`."""

    default_config: Any = None  # the connection's extra `sky_config`. Only a launch reads it, or fails for it.
    impersonates = True  # if its link does

    def __init__(
        self,
        server: Server,
        identity: Identity,
        log: Log,
        mask: Masker | None = None,
        retry_timeout: float = DEFAULT_RETRY_TIMEOUT,
        reread: Callable[[], Awaitable[Server]] | None = None,
        conn_id: str = "",
    ) -> None:
        self.identity, self.log, self.retry_timeout, self.conn_id = identity, log, retry_timeout, conn_id
        self.link = Link(server, reread)
        self.mask = (mask or Masker()).including(self.server.secrets)

    @property
    def server(self) -> Server:
        return self.link.server

    def expect_access(self) -> None:
        """Treat a refusal of the credentials as an outage, since they have already launched a job."""
        self.link.has_worked = True

    def with_log(self: S, log: Log, retry_timeout: float) -> S:
        """Return a client for the same user and on the same link, which masks only the server's own secrets."""
        client = copy.copy(self)
        client.log, client.mask, client.retry_timeout = log, Masker(self.server.secrets), retry_timeout
        return client

    def as_caller(self: S) -> S:
        """Return a client that acts as whom the credentials name, even if this one impersonates."""
        client = copy.copy(self)
        client.impersonates = False
        return client

    async def own_users(self) -> Callable[[str | None, str | None], bool] | None:
        """Return a test of a user's id and name, if our earlier jobs can be filed under another user than our next.

        That is so when ``impersonate`` has been switched on or off. A job of any third user may be a forgery.
        """
        info, asked = await self.info(), self.identity
        if not (info.acts_as or info.ignores(asked)):
            return None
        ids = info.user_id, info.caller_id, asked.id
        return lambda user_id, name: user_id in ids or name == asked.user  # the header takes a name for an id too

    async def aclose(self) -> None:
        await self.link.aclose()

    async def retry(self, call: Callable[[], Awaitable[T]], what: str, idempotent: bool = True) -> T:
        return await retrying(call, what=what, timeout=self.retry_timeout, log=self.log, idempotent=idempotent)

    async def info(self) -> ServerInfo:
        """Check, once, that this is a SkyPilot server that we can talk to, and learn who we are to it."""
        self.link.info = info = self.link.info or await self.retry(self._handshake, "reach SkyPilot")
        return info

    async def get(self, path: str, what: str, params: Mapping[str, Any] | None = None) -> Any:
        """Read a route that answers directly."""
        await self.info()
        return replies.json_of(await self.retry(lambda: self._expect_ok("GET", path, params=params), what))

    async def send_bytes(
        self, path: str, params: Mapping[str, Any], body: Callable[[], AsyncIterator[bytes]], size: int, what: str
    ) -> Any:
        """Post to a route that answers directly, and that is safe to repeat."""
        options = {"params": params, "headers": {"Content-Length": str(size)}, "timeout": _UPLOAD_TIMEOUT}
        return replies.json_of(await self.retry(lambda: self._expect_ok("POST", path, content=body(), **options), what))

    async def call(self, path: str, body: Mapping[str, Any], what: str) -> Any:
        """Make a request that is safe to repeat, and return its result. It is sent again only if it was lost."""
        payload = await self._payload(body)

        async def attempt() -> Any:
            return await self.result(await self._store("POST", path, json=payload), what)

        return await self.retry(attempt, what)

    async def submit(self, path: str, body: Mapping[str, Any], what: str, idempotent: bool) -> str:
        """Have the server store a request, and return its id."""
        payload = await self._payload(body)
        return await self.retry(lambda: self._store("POST", path, json=payload), what, idempotent)

    async def result(self, request_id: str, what: str) -> Any:
        """Wait for a stored request, however long it takes. Raises `RequestLost` if it will never finish."""
        progress, polling = Progress(what, self.log, self.mask), False

        async def look() -> Any:
            nonlocal polling
            patience, was_polling, polling = None if polling else SLOW_REQUEST, polling, True
            try:
                if not (was_polling and await self._is_active(request_id, progress)):
                    with anyio.move_on_after(patience):
                        return await self._result(request_id, what)
                return _NOT_YET
            except replies.RequestLost:
                raise
            except OutcomeUnknown as error:
                raise Refused(str(error)) from None  # only our waiting failed

        while (value := await self.retry(look, what, idempotent=False)) is _NOT_YET:
            await progress.pause()
        return value

    async def stream(self, path: str, body: Mapping[str, Any], what: str) -> AsyncGenerator[str, None]:
        """Yield the text of a streaming route. Opening it is retried; a break raises `OutcomeUnknown`."""
        payload = await self._payload(body)
        response = await self.retry(
            lambda: self._expect_ok("POST", path, json=payload, timeout=_LONG_TIMEOUT, stream=True), what
        )
        try:
            async for chunk in response.aiter_text():
                yield chunk
        except httpx.HTTPError as error:
            raise replies.network_error(error, self.server.url, self.mask) from None
        finally:
            await response.aclose()
        if request_id := response.headers.get(replies.REQUEST_ID):  # a stream that has failed looks like a short one
            await self.result(request_id, what)

    async def progress_of(self, request_id: str, what: str) -> str | None:
        """Say what SkyPilot is doing about a request. None if it has ended."""
        progress = Progress(what, None, self.mask)
        return progress.summary if await self._is_active(request_id, progress) else None

    async def _is_active(self, request_id: str, progress: Progress) -> bool:
        """Return whether a request is still active, and if so, log its progress."""
        if (record := await self._request_record(request_id)).get("status") not in (*QUEUED, "RUNNING"):
            return False
        params = {"request_id": request_id, "format": "plain", "follow": False, "tail": LOG_TAIL}
        log_tail = ""
        with contextlib.suppress(SkyError), anyio.move_on_after(SLOW_REQUEST):
            log_tail = (await self._expect_ok("GET", "/api/stream", params=params)).text
        progress.report(record["status"], record.get("status_msg") or "", log_tail)
        return True

    async def _request_record(self, request_id: str) -> dict[str, Any]:
        """Read a request's status without waiting for it. It is empty if the server does not know the request."""
        response = await self._expect_ok("GET", "/api/status", params={"request_ids": request_id})
        if not isinstance(records := replies.json_of(response), list):
            raise SkyProtocolError("SkyPilot's list of requests could not be read.")
        return dict(records[0]) if records else {}

    async def _payload(self, body: Mapping[str, Any]) -> dict[str, Any]:
        # Any common key that is left out is filled from the server's own process, its identity included.
        info = await self.info()
        return {
            "env_vars": {"SKYPILOT_USER_ID": info.user_id, "SKYPILOT_USER": info.user_name},
            "entrypoint": "airflow-sky",
            "entrypoint_command": "airflow-sky",
            "using_remote_api_server": True,
            **self._with_config(None),
            "override_skypilot_config_path": None,
            **body,
        }

    def _with_config(self, config: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return the part of a body that holds its settings, with the workspace among them."""
        workspace = {"active_workspace": self.identity.workspace} if self.identity.workspace else {}
        return {"override_skypilot_config": {**(config or {}), **workspace}}

    async def post(self, path: str, body: Mapping[str, Any], what: str) -> httpx.Response:
        """Post to a route that answers directly and changes nothing. A reply of HTTP 400 is returned too."""
        payload = await self._payload(body)

        async def attempt() -> httpx.Response:
            if (response := await self._send("POST", path, json=payload)).status_code not in (200, 400):
                raise replies.http_error(response, self.mask)
            return response

        return await self.retry(attempt, what)

    async def _store(self, method: str, path: str, **options: Any) -> str:
        response = await self._expect_ok(method, path, **options)
        if replies.REQUEST_ID not in response.headers:
            raise replies.not_skypilot(response)
        return response.headers[replies.REQUEST_ID]

    async def _result(self, request_id: str, what: str) -> Any:
        response = await self._send("GET", "/api/get", params={"request_id": request_id}, timeout=_LONG_TIMEOUT)
        return replies.request_result(response, what, self.mask)

    async def _expect_ok(self, method: str, path: str, **options: Any) -> httpx.Response:
        response = await self._send(method, path, **options)
        if response.status_code != 200:
            raise replies.http_error(response, self.mask)
        return response

    async def _send(
        self, method: str, path: str, stream: bool = False, in_handshake: bool = False, **options: Any
    ) -> httpx.Response:
        may_impersonate = self.impersonates and self.identity.impersonate and not in_handshake
        if may_impersonate and (user := (await self.info()).acts_as):  # after a renewal, that shakes hands again
            options["headers"] = {**options.get("headers", {}), HEADER: user}
        used = self.server
        try:
            http = self.link.http
            response = await http.send(http.build_request(method, path, **options), stream=stream)
            if response.status_code != 200:
                await response.aread()
        except httpx.HTTPError as error:
            raise await self._after_renewal(replies.network_error(error, used.url, self.mask), used) from None
        if response.status_code in replies.TURNED_AWAY or response.is_redirect:
            raise await self._after_renewal(replies.http_error(response, self.mask), used)
        self.link.has_worked |= response.status_code == 200 and path != _HEALTH
        return response

    async def _after_renewal(self, error: SkyError, used: Server) -> SkyError:
        """Read the connection again, and return what to raise for a call that ``used`` it as it was."""
        await self.link.renew(self.log)
        if changed := self.server != used:
            self.mask = self.mask.including(self.server.secrets)
        if isinstance(error, SkyAuthError | SkyConfigError) and (changed or self.link.has_worked):
            return Refused(str(error).rstrip("."))
        return error

    async def _handshake(self) -> ServerInfo:
        used = self.server
        response = await self._expect_ok("GET", _HEALTH, in_handshake=True)
        health = replies.json_of(response)
        if not isinstance(health, dict) or not str(health.get("api_version")).isdigit():
            raise replies.not_skypilot(response)
        version, api_version = str(health.get("version")), int(health["api_version"])
        if api_version < OLDEST_API_VERSION:
            raise SkyVersionError(
                f"{self.server.url} runs SkyPilot {version} (API version {api_version}), and airflow-sky {__version__} "
                f"needs {OLDEST_RELEASE} (API version {OLDEST_API_VERSION}) or later. Upgrade the server."
            )
        if health.get("status") == "needs_auth":
            problem = (
                f"{self.server.url} wants a person to sign in, which Airflow cannot do. Create a service account "
                "token in SkyPilot, and give it as the connection's password with no login."
            )
            raise await self._after_renewal(SkyAuthError(problem), used)
        if isinstance(user := health.get("user"), dict):
            info = ServerInfo(version, api_version, str(user.get("id")), str(user.get("name")), authenticated=True)
            return await impersonated(info, self.identity, self._whoami) if self.identity.impersonate else info
        return ServerInfo(version, api_version, self.identity.id, await self._user_name(), authenticated=False)

    async def _whoami(self, as_user: str) -> httpx.Response:
        return await self._send("GET", "/users/role", in_handshake=True, headers={HEADER: as_user})

    async def _user_name(self) -> str:
        """Return the name to send with our id. The server stores it, so a user known only by id keeps their name."""
        if self.identity.user_id and not self.identity.user_name:
            try:
                users = replies.json_of(await self._expect_ok("GET", "/users", in_handshake=True))
            except (Refused, OutcomeUnknown):
                raise
            except SkyError:
                users = None
            for user in users if isinstance(users, list) else ():
                if user.get("id") == self.identity.user_id and user.get("name"):
                    return str(user["name"])
        return self.identity.name


def _trust(server: Server) -> ssl.SSLContext | bool:
    if not server.url.startswith("https:"):
        return False  # nothing to verify, and loading the system's certificates takes tens of milliseconds
    if isinstance(server.verify, bool):
        return server.verify
    try:
        if Path(server.verify).is_dir():
            return ssl.create_default_context(capath=server.verify)
        return ssl.create_default_context(cafile=server.verify)
    except OSError as error:
        raise SkyConfigError(f"The connection's `verify` ({server.verify}) is no CA certificate: {error}") from None
