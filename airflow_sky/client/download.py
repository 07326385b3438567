"""Fetches a task file from a URL. It shares nothing with the API server's client, so no credential can go with it."""

from __future__ import annotations

import re

import anyio
import httpx

from airflow_sky.client.retry import Log, OutcomeUnknown, retrying
from airflow_sky.errors import SkyConfigError

_PATIENCE = 60.0


def is_url(location: object) -> bool:
    return isinstance(location, str) and location.lower().startswith(("http://", "https://"))


def label(url: str) -> str:
    """Return the URL without its login or its query, which may be a signature."""
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", url, flags=re.DOTALL)


async def download(url: str, limit: int, log: Log) -> bytes:
    """Fetch a URL's body, with retries. Reading stops a little after ``limit`` bytes."""

    async def attempt() -> bytes:
        try:
            with anyio.fail_after(_PATIENCE):
                http = httpx.AsyncClient(follow_redirects=True, timeout=20, headers={"Accept-Encoding": "identity"})
                async with http, http.stream("GET", url) as response:
                    return await _body(response, label(url), limit)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.TooManyRedirects) as error:
            raise SkyConfigError(f"{label(url)} cannot be fetched: {type(error).__name__}.") from None
        except (httpx.HTTPError, TimeoutError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise SkyConfigError(f"The certificate of {label(url)} is not trusted. Set SSL_CERT_FILE.") from None
            raise OutcomeUnknown(str(error) or type(error).__name__) from None

    return await retrying(attempt, what=f"fetch {label(url)}", timeout=_PATIENCE, log=log)


async def _body(response: httpx.Response, name: str, limit: int) -> bytes:
    if response.status_code in (408, 429) or response.status_code >= 500:
        raise OutcomeUnknown(f"HTTP {response.status_code}")
    if response.status_code != 200:
        raise SkyConfigError(f"{name} cannot be fetched: HTTP {response.status_code}.")
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > limit:
            break
    if body.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")):
        raise SkyConfigError(f"{name} is a web page. Give the address of the raw file.")
    return bytes(body)
