"""Prepares a spec for its launch: uploads its local files, and looks up its git refs."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import math
import os
import tempfile
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from airflow_sky.client.git import list_refs
from airflow_sky.client.rest import RestClient
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyConfigError, SkyError, SkyUnavailableError
from airflow_sky.spec.bundle import Bundle
from airflow_sky.spec.config import overlaid, read_config
from airflow_sky.spec.git import GitWorkdir
from airflow_sky.spec.model import Spec

CHUNK = 95_000_000  # the server assumes this size when it checks an upload against its limit
_ROUNDS = 3


async def prepare(client: RestClient, spec: Spec, what: str) -> tuple[Spec, str | None]:
    """Log what is being sent, upload its files and look up its git refs.

    Return the spec to send, and its upload's id if any. ``what`` says in words what is launched, and where.
    """
    spec = with_default_config(client, spec)
    workspace = f", in workspace {client.identity.workspace}" if client.identity.workspace else ""
    client.log.info("Sending %s, as user %s%s:", what, (await client.info()).user_name, workspace)
    for line in (*spec.describe(), *(f"git workdir {it.url}" for it in set(spec.repositories.values()))):
        client.log.info("  %s", client.mask(line))
    refs = {it.url: await _refs(it, client.log) for it in set(spec.repositories.values()) if it.ref}
    local = urlsplit(client.server.url).hostname in ("localhost", "127.0.0.1", "::1")  # no job could reach it there
    try:
        blob_id = await _upload(client, spec) if spec.sources else None
    except SkyError as error:  # a path can hold a secret, by way of a variable
        error.args = (client.mask(str(error)),)
        raise
    return spec.completed(refs, None if local else client.server.url), blob_id


def with_default_config(client: RestClient, spec: Spec) -> Spec:
    """Return the spec with the connection's settings under its own."""
    default = read_config(client.default_config, f"The extra `sky_config` of connection {client.conn_id!r}")
    return replace(spec, config=overlaid(default, spec.config))


async def _refs(repository: GitWorkdir, log: Log) -> frozenset[str] | None:
    refs = await asyncio.to_thread(list_refs, repository.url, repository.token, repository.ssh_key)
    if refs is None:
        kind = "commit" if repository.may_be_commit else "branch"
        log.warning(
            "git cannot read %s from here, so %s is taken for a %s. If the repository is private, give GIT_TOKEN or "
            "GIT_SSH_KEY in `secrets`.",
            *(repository.url, repository.ref, kind),
        )
    elif not repository.may_be_commit and not refs & {f"refs/heads/{repository.ref}", f"refs/tags/{repository.ref}"}:
        raise SkyConfigError(f"{repository.url} has no branch or tag {repository.ref}.")
    return refs


async def _upload(client: RestClient, spec: Spec) -> str:
    warnings: list[str] = []
    bundle = await asyncio.to_thread(Bundle, spec.sources, warnings.append)
    for line in bundle.describe():
        client.log.info("  upload %s", client.mask(line))
    for warning in warnings:
        client.log.warning("%s", client.mask(warning))
    blob_id = await asyncio.to_thread(bundle.digest)
    if not await client.has_blob(blob_id):
        async with _one_at_a_time(blob_id):
            if not await client.has_blob(blob_id):
                client.log.info("Uploading the job's local files.")
                with tempfile.TemporaryFile() as file:
                    await asyncio.to_thread(bundle.write, file, blob_id)
                    await _send(client, blob_id, file)
                return blob_id
    client.log.info("SkyPilot already has the job's local files.")
    return blob_id


async def _send(client: RestClient, blob_id: str, file: IO[bytes]) -> None:
    file.flush()
    size = os.fstat(file.fileno()).st_size
    count = math.ceil(size / CHUNK)
    for _ in range(_ROUNDS):  # a server that restarts has lost the chunks that it had
        for index in range(count):
            end = min(size, (index + 1) * CHUNK)
            complete = await client.upload_chunk(blob_id, index, count, file.fileno(), range(index * CHUNK, end))
            client.log.info("Uploaded %.1f of %.1f MB.", (size if complete else end) / 1e6, size / 1e6)
            if complete:
                return
    raise SkyUnavailableError(f"SkyPilot still lacks part of the upload after {_ROUNDS} rounds.")


@contextlib.asynccontextmanager
async def _one_at_a_time(blob_id: str) -> AsyncIterator[None]:
    """Hold this machine's lock for an upload.

    Mapped tasks start together, so one uploads while the others wait to find it done.
    """
    path = Path(tempfile.gettempdir(), f"airflow-sky-upload-{os.getuid()}-{blob_id[:2]}.lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without the lock, the worst is a second upload
            lock = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, lock)
            while os.fstat(lock).st_uid == os.getuid():
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                await asyncio.sleep(0.2)
        yield
