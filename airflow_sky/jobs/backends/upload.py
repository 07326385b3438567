"""Prepares a spec for its launch: pins its local files and its git refs to their content, and uploads the files."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import functools
import math
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from airflow_sky.client.git import list_refs
from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient
from airflow_sky.errors import SkyError, SkyUnavailableError
from airflow_sky.spec.bundle import Bundle
from airflow_sky.spec.config import check_not_dropped, overlaid, read_config
from airflow_sky.spec.git import GitWorkdir
from airflow_sky.spec.model import Spec
from airflow_sky.spec.own_uploads import guarded

CHUNK = 95_000_000  # the server assumes this size when it checks an upload against its limit
_ROUNDS = 3


def resolved(repository: GitWorkdir) -> GitWorkdir:
    """Return a git workdir with its commit, if git can read the repository from here."""
    refs = None if repository.commit else list_refs(repository.url, repository.token, repository.ssh_key)
    return repository if refs is None else repository.at(refs)


def pinned(spec: Spec, resolve: Callable[[GitWorkdir], GitWorkdir] = resolved) -> Spec:
    """Return the spec with its files and its commits as they are now. Whatever is sent of it is then just that."""
    if spec.bundle or not (spec.sources or spec.repositories):
        return spec
    with _masking(Masker(spec.secrets)):
        bundle, once = Bundle(spec.sources), functools.cache(resolve)  # so that all stages get the same commit
        bundle.contents  # noqa: B018
        return replace(spec, bundle=bundle, repositories={at: once(it) for at, it in spec.repositories.items()})


async def prepare(client: RestClient, spec: Spec, what: str, shares_machine: bool = False) -> tuple[Spec, str | None]:
    """Log what is being sent, and upload its files.

    Return the spec to send, and its upload's id if any. ``what`` says in words what is launched, and where.
    """
    spec = with_default_config(
        client, await asyncio.to_thread(pinned, spec) if spec.sources or spec.repositories else spec
    )
    info = await client.info()
    check_not_dropped(spec.config, info.api_version)
    workspace = f", in workspace {client.identity.workspace}" if client.identity.workspace else ""
    client.log.info("Sending %s, as user %s%s:", what, info.user_name, workspace)
    for line in spec.describe():
        client.log.info("  %s", client.mask(line))
    for it in dict.fromkeys(spec.repositories.values()):
        client.log.info("  %s", client.mask(f"git workdir {it.address}{f', at {it.commit}' if it.commit else ''}"))
        if not it.commit:
            client.log.warning(
                "git cannot read %s from here, so the node clones what %s is then. If the repository is private, give "
                "GIT_TOKEN or GIT_SSH_KEY in `secrets`.",
                *(it.url, it.ref or "HEAD"),
            )
    local = urlsplit(client.server.url).hostname in ("localhost", "127.0.0.1", "::1")  # no job could reach it there
    spec = guarded(spec) if shares_machine else spec
    with _masking(client.mask):
        blob_id = await _upload(client, spec.bundle) if spec.bundle and spec.sources else None
    return spec.completed(None if local else client.server.url), blob_id


def with_default_config(client: RestClient, spec: Spec) -> Spec:
    """Return the spec with the connection's settings under its own."""
    default = read_config(client.default_config, f"The extra `sky_config` of connection {client.conn_id!r}")
    return replace(spec, config=overlaid(default, spec.config))


@contextlib.contextmanager
def _masking(mask: Masker) -> Iterator[None]:
    try:
        yield
    except SkyError as error:  # a path can hold a secret, by way of a variable
        error.args = (mask(str(error)),)
        raise


async def _upload(client: RestClient, bundle: Bundle) -> str:
    for line in bundle.describe():
        client.log.info("  upload %s", client.mask(line))
    blob_id = bundle.blob_id
    if not await client.has_blob(blob_id):
        async with _one_at_a_time(blob_id):
            if not await client.has_blob(blob_id):
                client.log.info("Uploading the job's local files.")
                with tempfile.TemporaryFile() as file:
                    await asyncio.to_thread(bundle.write, file)
                    await send_zip(client, blob_id, file)
                return blob_id
    client.log.info("SkyPilot already has the job's local files.")
    return blob_id


async def send_zip(client: RestClient, blob_id: str, file: IO[bytes]) -> None:
    """Upload a bundle's zip under its id."""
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
