"""Asks a container registry which image a tag stands for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

import httpx
import tenacity

from airflow_sky.errors import SkyError, SkyUnavailableError

_PATIENCE = 20
_PAUSES = (1, 4, 10)  # no longer, since a worker may have no route to the registry at all
_DOCKER_HUB = "registry-1.docker.io"
_LOCAL = ("localhost", "127.0.0.1")  # Docker too speaks plain HTTP to these
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"
)
_IMAGE = re.compile(r"(?:(localhost|[\w-]+(?=[.:])[\w.-]*(?::\d+)?)/)?([a-z0-9][\w./-]*)(?::([\w.-]+))?")


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(SkyUnavailableError),
    wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _PAUSES)),
    stop=tenacity.stop_after_attempt(len(_PAUSES) + 1) | tenacity.stop_after_delay(2 * _PATIENCE),
    reraise=True,
)
def image_digest(image: str, variables: Mapping[str, str]) -> str:
    """Return the digest of an image, or raise `SkyError` with the reason why it is not to be had.

    ``variables`` are the task's, which may have SkyPilot's login for a registry.
    """
    url, login = manifest_url(image, variables)
    try:
        with httpx.Client(timeout=_PATIENCE, headers={"Accept": _MANIFESTS}, follow_redirects=True) as http:
            reply = http.head(url)
            challenge = reply.headers.get("WWW-Authenticate", "") if reply.status_code == 401 else ""
            if challenge.lower().startswith("bearer"):
                reply = http.head(url, headers={"Authorization": f"Bearer {_token(http, challenge, login)}"})
            elif challenge and login:
                reply = http.head(url, auth=login)
    except (httpx.HTTPError, httpx.InvalidURL, KeyError, TypeError, ValueError) as error:
        may_pass = (
            _is_busy(error.response)
            if isinstance(error, httpx.HTTPStatusError)
            else isinstance(error, httpx.TransportError)
        )
        problem = f"its registry could not be asked: {type(error).__name__}"
        raise (SkyUnavailableError if may_pass else SkyError)(problem) from None
    if reply.status_code != 200 or not (digest := reply.headers.get("Docker-Content-Digest")):
        problem = f"its registry has answered HTTP {reply.status_code}, with no digest"
        raise (SkyUnavailableError if _is_busy(reply) else SkyError)(problem)
    return str(digest)


def manifest_url(image: str, variables: Mapping[str, str]) -> tuple[str, tuple[str, str] | None]:
    """Return where an image's manifest is, and the task's login if that is for the same registry."""
    server, user, password = (variables.get(f"SKYPILOT_DOCKER_{it}", "") for it in ("SERVER", "USERNAME", "PASSWORD"))
    found = _IMAGE.fullmatch(image)
    if found and server and not found[1]:  # SkyPilot puts the server in front
        found = _IMAGE.fullmatch(f"{server}/{image}")
    if not found:
        raise SkyError("that is no image's name")
    host, path, tag = found[1] or "docker.io", found[2], found[3] or "latest"
    login = (user, password) if password and host == server.partition("/")[0] else None
    if host in ("docker.io", "index.docker.io"):
        host, path = _DOCKER_HUB, path if "/" in path else f"library/{path}"
    return f"{'http' if host.partition(':')[0] in _LOCAL else 'https'}://{host}/v2/{path}/manifests/{tag}", login


def _is_busy(reply: httpx.Response) -> bool:
    return reply.status_code == 429 or reply.is_server_error


def _token(http: httpx.Client, challenge: str, login: tuple[str, str] | None) -> str:
    fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
    realm = urlsplit(fields.pop("realm"))
    is_private = realm.scheme == "https" or realm.hostname in _LOCAL
    answer = http.get(realm.geturl(), params=fields, auth=login if is_private else None).raise_for_status().json()
    return str(answer["token"] if "token" in answer else answer["access_token"])
