"""The same few calls for a disk, for S3 through boto3, and for Google's storage through Google's library."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import threading
import uuid
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from .folders import make_folder, remove, walk

FILES_AT_ONCE = 8
GZIPPED = " gzip"  # ends the version of a file whose stored bytes have to be unpacked
_PARTS_AT_ONCE = 8
_PART = 8 << 20
_BLOCK = 1 << 20


class Item(NamedTuple):
    """A file in a listing."""

    size: int
    version: str  # it changes whenever the content does


class Sink(Protocol):
    """Takes a file's content, in order."""

    def write(self, block: bytes, /) -> object: ...


class Store:
    """One bucket, or the disk. A call raises its library's own errors."""

    most_listed: int | None = None  # a bucket's listing ends there

    def list(self, key: str) -> dict[str, Item]:
        """List a folder's files by their names in it, or a file under the name ""."""
        raise NotImplementedError

    def item(self, key: str) -> Item | None:
        """Return a file as a listing has it, or None if there is no such file."""
        raise NotImplementedError

    def read(self, key: str) -> bytes | None:
        """Return a small file's content, or None if there is no such file."""
        raise NotImplementedError

    def write(self, key: str, content: bytes) -> None:
        """Write a small file. A reader sees it whole or not at all."""
        raise NotImplementedError

    def upload(self, path: Path, key: str) -> None:
        raise NotImplementedError

    def download(self, key: str, sink: Sink, size: int, version: str | None) -> bool:
        """Pass on a file's stored bytes. Return False if a version is given, and they may be of another."""
        raise NotImplementedError

    def remove(self, key: str) -> None:
        """Remove a file or a folder, if it is there."""
        raise NotImplementedError

    def may_pass(self, error: Exception) -> bool:
        """Return whether a call that has raised this may work later."""
        raise NotImplementedError


class Disk(Store):
    """A volume or a shared disk."""

    def list(self, key: str) -> dict[str, Item]:
        if not os.path.exists(key):
            return {}
        return {name: _on_disk(path.stat()) for name, path, is_file in walk(Path(key)) if is_file}

    def item(self, key: str) -> Item | None:
        try:
            return _on_disk(os.stat(key))
        except FileNotFoundError:
            return None

    def read(self, key: str) -> bytes | None:
        try:
            return Path(key).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, key: str, content: bytes) -> None:
        draft = Path(f"{key}.{uuid.uuid4().hex}.draft")
        make_folder(draft.parent)
        draft.write_bytes(content)
        draft.replace(key)

    def upload(self, path: Path, key: str) -> None:
        make_folder(os.path.dirname(key))
        shutil.copyfile(path, key)

    def download(self, key: str, sink: Sink, size: int, version: str | None) -> bool:
        with open(key, "rb") as file:
            shutil.copyfileobj(file, sink, _BLOCK)
            return version in (None, _on_disk(os.fstat(file.fileno())).version)

    def remove(self, key: str) -> None:
        remove(Path(key))

    def may_pass(self, error: Exception) -> bool:
        return False


class S3(Store):
    """A bucket of S3, or of any service that is compatible with it."""

    def __init__(self, client: Any, bucket: str) -> None:
        from boto3.s3.transfer import TransferConfig

        self._client, self._bucket = client, bucket
        self._in_parts = TransferConfig(_PART, _PARTS_AT_ONCE, _PART, max_io_queue=16)
        self._one_large_file = threading.Lock()  # its parts wait in memory until they are in order

    @staticmethod
    def settings() -> Any:
        """Return the settings for a client."""
        from botocore.config import Config

        connections = FILES_AT_ONCE * _PARTS_AT_ONCE
        return Config(max_pool_connections=connections, connect_timeout=10, retries={"mode": "standard"})

    def list(self, key: str) -> dict[str, Item]:
        prefix = f"{key}/" if key else ""
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
        found = (it for page in pages for it in page.get("Contents", ()) if not it["Key"].endswith("/"))
        files = {
            it["Key"][len(prefix) :]: Item(it["Size"], it["ETag"]) for it in itertools.islice(found, self.most_listed)
        }
        single = None if files or not key else self.item(key)
        return {"": single} if single else files

    def item(self, key: str) -> Item | None:
        head = self._if_there(self._client.head_object, key)
        return Item(head["ContentLength"], head["ETag"]) if head else None

    def read(self, key: str) -> bytes | None:
        reply = self._if_there(self._client.get_object, key)
        return bytes(reply["Body"].read()) if reply else None

    def write(self, key: str, content: bytes) -> None:
        self._client.put_object(Bucket=self._bucket, Key=key, Body=content)

    def upload(self, path: Path, key: str) -> None:
        if path.stat().st_size > _PART:
            self._client.upload_file(str(path), self._bucket, key, Config=self._in_parts)
            return
        with path.open("rb") as file:  # the other call starts threads of its own, which costs more than a small file
            self._client.put_object(Bucket=self._bucket, Key=key, Body=file)

    def download(self, key: str, sink: Sink, size: int, version: str | None) -> bool:
        if size <= _PART:
            reply = self._client.get_object(Bucket=self._bucket, Key=key)
            shutil.copyfileobj(reply["Body"], sink, _BLOCK)
            return version is None or _bare(reply["ETag"]) == _bare(version)
        try:
            with self._one_large_file:
                self._client.download_fileobj(self._bucket, key, sink, Config=self._in_parts)
        except Exception:  # a recent boto3 stops at a part of another version, and an older one goes on
            if self._still_has(key, version):
                raise
            return False
        return self._still_has(key, version)

    def remove(self, key: str) -> None:
        for name in self.list(key):
            self._client.delete_object(Bucket=self._bucket, Key=f"{key}/{name}" if name else key)

    def may_pass(self, error: Exception) -> bool:
        from boto3.exceptions import S3UploadFailedError
        from botocore import exceptions

        cause = error.__context__ if isinstance(error, S3UploadFailedError) else error
        if isinstance(cause, exceptions.ClientError):
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            return status >= 500 or status in (408, 429) or _code(cause) == "RequestTimeout"
        lasting = (exceptions.NoCredentialsError, exceptions.ParamValidationError, exceptions.SSLError, UnicodeError)
        return not isinstance(cause, lasting) and not _is_about_a_local_file(error)

    def _still_has(self, key: str, version: str | None) -> bool:
        if version is None:
            return True
        item = self.item(key)
        return item is not None and _bare(item.version) == _bare(version)

    def _if_there(self, call: Any, key: str) -> Any:
        try:
            return call(Bucket=self._bucket, Key=key)
        except self._client.exceptions.ClientError as error:
            if _code(error) not in ("NoSuchKey", "404"):
                raise
            return None


class GCS(Store):
    """A bucket of Google Cloud Storage. Without a ``key``, the machine's own identity is used."""

    def __init__(self, key: dict[str, Any] | None, bucket: str) -> None:
        import google.auth
        from google.api_core.exceptions import NotFound
        from google.cloud import storage

        credentials = google.auth.load_credentials_from_dict(key)[0] if key else None
        self._bucket, self._not_found = storage.Client(None, credentials).bucket(bucket), NotFound

    def list(self, key: str) -> dict[str, Item]:
        prefix = f"{key}/" if key else ""
        blobs = (it for it in self._bucket.list_blobs(prefix=prefix) if it.name[-1] != "/")
        files = {it.name[len(prefix) :]: _of_blob(it) for it in itertools.islice(blobs, self.most_listed)}
        single = None if files or not key else self.item(key)
        return {"": single} if single else files

    def item(self, key: str) -> Item | None:
        blob = self._bucket.get_blob(key)
        return _of_blob(blob) if blob else None

    def read(self, key: str) -> bytes | None:
        with contextlib.suppress(self._not_found):
            return bytes(self._bucket.blob(key).download_as_bytes())
        return None

    def write(self, key: str, content: bytes) -> None:
        self._bucket.blob(key).upload_from_string(content, "application/octet-stream")

    def upload(self, path: Path, key: str) -> None:
        self._bucket.blob(key, chunk_size=_PART).upload_from_filename(str(path))

    def download(self, key: str, sink: Sink, size: int, version: str | None) -> bool:
        blob = self._bucket.blob(key)
        blob.download_to_file(sink, raw_download=True)  # it checks the bytes, and keeps the reply's headers
        sent = {str(it) for it in (blob.md5_hash, blob.generation) if it}
        return version is None or not sent or version.split()[0] in sent or self.item(key) == (size, version)

    def remove(self, key: str) -> None:
        for name in self.list(key):
            self._bucket.delete_blob(f"{key}/{name}" if name else key)

    def may_pass(self, error: Exception) -> bool:
        from google.api_core.exceptions import ClientError
        from google.auth.exceptions import RefreshError

        if isinstance(error, ClientError):
            return error.code in (408, 429)
        if isinstance(error, RefreshError):
            return bool(error.retryable)
        return not isinstance(error, UnicodeError) and not _is_about_a_local_file(error)


def _on_disk(stat: os.stat_result) -> Item:
    return Item(stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}")


def _of_blob(blob: Any) -> Item:
    packing = GZIPPED if (blob.content_encoding or "").lower() == "gzip" else ""
    return Item(blob.size, f"{blob.md5_hash or blob.generation}{packing}")


def _bare(etag: str) -> str:
    """Return an ETag without its quotes and its mark of weakness, which some services give only in some replies."""
    return etag.replace("W/", "", 1).strip('"')


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _is_about_a_local_file(error: Exception) -> bool:
    return isinstance(error, OSError) and bool(error.errno) and not isinstance(error, (ConnectionError, TimeoutError))
