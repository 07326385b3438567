"""Turns the API server's replies, and whatever answers in its place, into values and errors.

Replies hold pickles and secrets. Only plain fields are read here, and no reply is ever quoted whole.
"""

from __future__ import annotations

import json
import re
import ssl
from typing import Any

import httpx

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import OutcomeUnknown, Refused
from airflow_sky.client.text import one_line, plain
from airflow_sky.errors import (
    SkyAuthError,
    SkyConfigError,
    SkyError,
    SkyProtocolError,
    SkyRequestError,
    SkyVersionError,
)

REQUEST_ID = "X-Skypilot-Request-ID"
TURNED_AWAY = (401, 502, 504)  # what stale credentials get, and what a proxy says of a server that has moved


class RequestLost(OutcomeUnknown):
    """The server accepted a request, and will not finish it. Asking for its result again cannot help."""


class RequestForgotten(RequestLost):
    """The server does not know the request. In a rolling upgrade, the old server may still be finishing it."""


class ControllerUnreachable(RequestLost):
    """The request has failed because a controller, which may have live jobs, pools or services, did not answer."""


class NoSuchCluster(SkyRequestError):
    """The server knows no cluster of that name."""


class ClusterNotUp(SkyRequestError):
    """A cluster, or the jobs controller, is not UP. That alone does not say whether anything runs there."""


class ClusterStopped(ClusterNotUp):
    """The cluster is STOPPED, so nothing runs there."""


class ControllerIdle(ClusterNotUp):
    """The jobs controller is stopped, or has never been up. So no job is live, though ended ones may be on its disk."""


# What the server says of a request that it will refuse again, under no class of its own.
_BAD_INPUT = re.compile(
    r"Workspace .* does not exist|Pool '?[\w.-]+'? not found|Invalid (task|resources|storage|service|config) YAML"
    r"|Managed job `event_callback` is deprecated"
)
_NOT_UP = "ClusterNotUpError"
_FAILURES: dict[str, type[SkyRequestError]] = {_NOT_UP: ClusterNotUp, "ClusterDoesNotExist": NoSuchCluster}


def json_of(response: httpx.Response) -> Any:
    """Return a reply's JSON body, or None if it is not JSON."""
    try:
        return response.json()
    except ValueError:
        return None


def not_skypilot(response: httpx.Response) -> SkyProtocolError:
    """Return the error for a reply that did not come from a SkyPilot API server."""
    kind = response.headers.get("content-type", "no content type").split(";")[0]
    return SkyProtocolError(
        f"{_address(response.url)} answered with HTTP {response.status_code} ({kind}), which is not what a SkyPilot "
        "API server sends. Check the connection's host, its port and any path prefix."
    )


def network_error(error: httpx.HTTPError, url: str, mask: Masker) -> SkyError:
    """Return our error for a failure of the network or of TLS."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return SkyConfigError(
            f"The certificate of {url} is not trusted ({cause.verify_message}). "
            "For a private CA, set the connection's extra `verify` to the path of its certificate."
        )
    if getattr(cause, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return SkyConfigError(f"{url} does not speak HTTPS. Start the connection's host with http:// if that is meant.")
    detail = one_line(mask(str(error))) or type(error).__name__
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout | httpx.ProxyError):
        return Refused(f"no connection to {url} ({detail})")
    return OutcomeUnknown(f"the connection to {url} broke ({detail})")


def http_error(response: httpx.Response, mask: Masker) -> SkyError:
    """Return the error that a reply other than 200 stands for."""
    status, body = response.status_code, json_of(response)
    if 300 <= status < 400:
        return _redirect_error(response)
    reason = one_line(mask(_reason(response, body)))
    if status in (401, 403):
        return _auth_error(response, reason)
    if status == 413:
        return SkyConfigError(
            f"{_address(response.url)} takes nothing so large (HTTP 413: {reason}). Upload less, or raise the limit "
            "of the server or its proxy: uploads go in pieces of 95 MB."
        )
    if status == 507:
        return SkyRequestError(f"The disk of {_origin(response.url)} is full (HTTP 507: {reason}). Free some of it.")
    if status == 503 and REQUEST_ID in response.headers:
        return Refused(f"HTTP 503: {reason}")  # SkyPilot's own, sent before it stores a request
    if status in (408, 429) or status >= 500:
        return OutcomeUnknown(f"HTTP {status}: {reason}")
    if not isinstance(body, dict) or (status in (404, 405) and REQUEST_ID not in response.headers):
        return not_skypilot(response)
    if body.get("error") == "version_mismatch":
        return SkyVersionError(f"The SkyPilot server refuses this provider's version: {reason}. Upgrade airflow-sky.")
    return SkyRequestError(f"SkyPilot refused {response.url.path} (HTTP {status}): {reason}")


def refusal(response: httpx.Response, mask: Masker) -> str:
    """Return the reason in a reply of HTTP 400."""
    return one_line(mask(plain(_reason(response, json_of(response)))), 1000)


def _auth_error(response: httpx.Response, reason: str) -> SkyError:
    if response.status_code == 403:
        return SkyAuthError(f"The connection's user may not call {_address(response.url)} (HTTP 403: {reason}).")
    if b"Service account authentication failed" in response.content:  # its database has, and the token may be good
        return Refused(f"the server could not check the token (HTTP 401: {reason})")
    return SkyAuthError(
        f"{_origin(response.url)} refused the connection's credentials (HTTP 401: {reason}). Give a login and "
        "a password for basic auth, or a service account token (sky_...) as the password with no login."
    )


def request_result(response: httpx.Response, what: str, mask: Masker) -> Any:
    """Return a request's result from the reply of ``/api/get``, or raise its error."""
    body = json_of(response)
    if response.status_code == 404 and REQUEST_ID in response.headers:
        raise RequestForgotten("the server has forgotten the request, as it does when it restarts")
    if response.status_code == 503 and isinstance(body, dict) and "should be retried" in str(body.get("detail")):
        raise RequestLost("the server interrupted the request")  # up to SkyPilot 0.13
    record = body.get("detail") if response.status_code == 500 and isinstance(body, dict) else body
    if not isinstance(record, dict) or "return_value" not in record:
        raise not_skypilot(response) if response.status_code == 200 else http_error(response, mask)
    try:
        error, value = json.loads(record.get("error") or "null"), json.loads(record["return_value"] or "null")
    except (TypeError, ValueError):
        raise SkyProtocolError(f"SkyPilot's reply could not be read, when asked to {what}.") from None
    if record.get("status") == "CANCELLED":
        raise RequestLost("the request was interrupted on the server")
    if error or record.get("status") != "SUCCEEDED":
        raise _request_error(error or {}, what, mask)
    return value


def _request_error(error: dict[str, Any], what: str, mask: Masker) -> SkyError:
    kind, said = str(error.get("type", "")), plain(str(error.get("message", "no reason given")))
    message = mask(said).strip()
    if kind == _NOT_UP and (found := re.match(r"Failed to connect to (\w+ controller)", said)):
        return ControllerUnreachable(f"the API server cannot reach the {found[1]}")
    if kind in ("RequestInterruptedError", "ConcurrentWorkerExhaustedError"):
        return RequestLost(one_line(message))
    if kind == "InvalidSkyPilotConfigError" or _BAD_INPUT.match(message):
        return SkyConfigError(f"SkyPilot could not {what}: {message}")
    if kind == "PermissionDeniedError":
        return SkyAuthError(f"SkyPilot does not allow this user to {what}: {message}")
    failure = ClusterStopped if kind == _NOT_UP and "STOPPED" in said else _FAILURES.get(kind, SkyRequestError)
    return failure(f"SkyPilot could not {what}: {message} ({kind})", kind)


def _reason(response: httpx.Response, body: Any) -> str:
    detail = body.get("detail", body.get("message")) if isinstance(body, dict) else None
    if isinstance(detail, list):  # a validation error, whose "input" echoes what we sent
        return "; ".join(f"{item.get('loc')}: {item.get('msg')}" for item in detail if isinstance(item, dict))
    if isinstance(detail, dict):
        return str(detail.get("message", response.reason_phrase))
    return str(detail or re.sub(r"<[^<>]*>", " ", response.text[:20_000]).strip() or response.reason_phrase)


def _redirect_error(response: httpx.Response) -> SkyError:
    target = response.url.join(response.headers.get("location", ""))
    if target.path.endswith(response.url.path):
        return SkyConfigError(
            f"{_address(response.url)} redirects to {_address(target)}. Credentials never follow a redirect: "
            "put the new address in the connection's host."
        )
    return SkyAuthError(
        f"{_origin(response.url)} redirects to a sign-in page ({_address(target)}), which Airflow cannot fill in. "
        "Create a service account token in SkyPilot, and give it as the connection's password with no login."
    )


def _origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _address(url: httpx.URL) -> str:
    return _origin(url) + url.path
