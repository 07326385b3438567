"""The same few calls for a disk, for S3 through boto3, and for Google's storage through Google's library."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import mimetypes
import os
import shutil
import threading
import uuid
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Protocol, TypeVar

from .folders import make_folder, remove, walk
from .parts import BLOCK, FILES_AT_ONCE, PART, PARTS_AT_ONCE, Repeat, from_s3, to_gcs, to_s3

T = TypeVar("T")

GZIPPED = " gzip"  # ends the version of a file whose stored bytes have to be unpacked


class Taken(Exception):
    """There is already a file where one was to be created."""


class Item(NamedTuple):
    size: int
    version: str  # it changes whenever the content does


class Sink(Protocol):
    """Takes a file's content, in order."""

    def write(self, block: bytes, /) -> object: ...


class Store(Protocol):
    """One bucket, or the disk. A call raises its library's own errors."""

    most_listed: int | None = None  # a bucket's listing ends there

    def list(self, key: str) -> dict[str, Item]:
        """List a folder's files by their names in it, or a file under the name ""."""

    def item(self, key: str) -> Item | None:
        """Return a file as a listing has it, or None if there is no such file."""

    def read(self, key: str) -> bytes | None:
        """Return a small file's content, or None if there is no such file."""

    def write(self, key: str, content: bytes, once: bool = False) -> None:
        """Write a small file. A reader sees it whole or not at all. With ``once``, raise `Taken` if it exists."""

    def upload(self, path: Path, key: str, repeat: Repeat) -> None:
        """Create a file in parts, or raise `Taken`. Each part is a call of its own, so a break costs only that."""

    def copy(self, source: str, key: str) -> None:
        """Copy a file within the store. A bucket does that without sending it here."""

    def expiry(self, key: str) -> str:
        """Return what the store says of a rule that will delete a file, if it says."""
        return ""

    def download(self, key: str, sink: Sink, size: int, version: str | None) -> bool:
        """Pass on a file's stored bytes. Return False if a version is given, and they may be of another."""

    def remove(self, key: str) -> None:
        """Remove a file if it is there, and on a disk also a folder."""

    def may_pass(self, error: Exception) -> bool:
        """Return whether a call that has raised this may work later."""


class Disk(Store):
    """A volume or a shared disk.

    :param anchor: A folder that is there for as long as the disk is mounted. It is never made, since files would then
        go to the machine's own disk, and without it no file counts as absent.
    """

    def __init__(self, anchor: str = "") -> None:
        self._anchor = anchor

    def list(self, key: str) -> dict[str, Item]:
        found = walk(Path(key)) if self.item(key) else ()
        return {name: item for name, path, is_file in found if is_file and (item := self.item(str(path)))}

    def item(self, key: str) -> Item | None:
        return self._if_there(lambda: _on_disk(os.stat(key)))

    def read(self, key: str) -> bytes | None:
        return self._if_there(Path(key).read_bytes)

    def write(self, key: str, content: bytes, once: bool = False) -> None:
        draft = Path(key).with_name(f".{uuid.uuid4().hex}.draft")
        make_folder(draft.parent, self._anchor)
        try:
            draft.write_bytes(content)
            if once:
                with contextlib.suppress(OSError):  # it exists, or the disk has no hard links
                    return os.link(draft, key)
                if os.path.lexists(key):
                    raise Taken(f"{key} exists")
            draft.replace(key)
        finally:
            remove(draft)

    def upload(self, path: Path, key: str, repeat: Repeat) -> None:
        def copy() -> None:
            make_folder(os.path.dirname(key), self._anchor)
            if os.path.lexists(key):
                raise Taken(f"{key} exists")
            with path.open("rb") as source, open(key, "xb") as target:
                shutil.copyfileobj(source, target, BLOCK)

        repeat(copy)

    def copy(self, source: str, key: str) -> None:
        draft = Path(key).with_name(f".{uuid.uuid4().hex}.draft")
        make_folder(draft.parent, self._anchor)
        try:
            shutil.copyfile(source, draft)
            draft.replace(key)
        finally:
            remove(draft)

    def download(self, key: str, sink: Sink, size: int, version: str | None) -> bool:
        with open(key, "rb") as file:
            shutil.copyfileobj(file, sink, BLOCK)
            return version in (None, _on_disk(os.fstat(file.fileno())).version)

    def remove(self, key: str) -> None:
        remove(Path(key))

    def may_pass(self, error: Exception) -> bool:
        if not (self._anchor and isinstance(error, OSError)):
            return False
        is_gone = error.errno == errno.ENOENT and f"{error.filename}/".startswith(f"{self._anchor}/")
        return is_gone or error.errno in (errno.ESTALE, errno.ENOTCONN) or not os.path.isdir(self._anchor)

    def _if_there(self, call: Callable[[], T]) -> T | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return call()
        if self._anchor and not os.path.isdir(self._anchor):
            raise FileNotFoundError(errno.ENOENT, "The store's volume seems to be unmounted", self._anchor)
        return None


class S3(Store):
    """A bucket of S3, or of any service that is compatible with it."""

    def __init__(self, client: Any, bucket: str) -> None:
        self._client, self._bucket = client, bucket
        self._has_conditions = True  # until the library or the service turns one down
        self._one_large_file = threading.Lock()  # its parts wait in memory until they are in order

    @staticmethod
    def settings() -> Any:
        from botocore.config import Config

        connections = FILES_AT_ONCE * PARTS_AT_ONCE
        return Config(max_pool_connections=connections, connect_timeout=10, retries={"mode": "standard"})

    def do_without_keys(self) -> bool:
        """Send requests unsigned, as for a public bucket, if there are no keys. Return whether that is so."""
        from botocore import exceptions, handlers

        try:
            self._client.generate_presigned_url("list_buckets")  # this sends nothing
        except exceptions.NoCredentialsError:
            self._client.meta.events.register("choose-signer.s3.*", handlers.disable_signing)
            return True
        return False

    def list(self, key: str) -> dict[str, Item]:
        prefix = f"{key}/" if key else ""
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
        found = (it for page in pages for it in page.get("Contents", ()))
        files = ((it["Key"][len(prefix) :], Item(it["Size"], it["ETag"])) for it in found)
        return _listing(self, key, files, self._client.exceptions.ClientError)

    def item(self, key: str) -> Item | None:
        head = self._if_there(self._client.head_object, key)
        return Item(head["ContentLength"], head["ETag"]) if head else None

    def read(self, key: str) -> bytes | None:
        reply = self._if_there(self._client.get_object, key)
        return bytes(reply["Body"].read()) if reply else None

    def write(self, key: str, content: bytes, once: bool = False) -> None:
        if once:
            self._create(self._client.put_object, Bucket=self._bucket, Key=key, Body=content)
        else:
            self._client.put_object(Bucket=self._bucket, Key=key, Body=content)

    def upload(self, path: Path, key: str, repeat: Repeat) -> None:
        complete = functools.partial(self._create, self._client.complete_multipart_upload)
        to_s3(self._client, path, {"Bucket": self._bucket, "Key": key}, complete, repeat)

    def copy(self, source: str, key: str) -> None:
        self._client.copy({"Bucket": self._bucket, "Key": source}, self._bucket, key)

    def expiry(self, key: str) -> str:
        return str(self._client.head_object(Bucket=self._bucket, Key=key).get("Expiration", ""))

    def download(self, key: str, sink: Sink, size: int, version: str | None) -> bool:
        if size <= PART:
            reply = self._client.get_object(Bucket=self._bucket, Key=key)
            shutil.copyfileobj(reply["Body"], sink, BLOCK)
            return version is None or _bare(reply["ETag"]) == _bare(version)
        try:
            with self._one_large_file:
                tags = from_s3(self._client, {"Bucket": self._bucket, "Key": key}, size, sink.write)
        except Exception:  # as when a shorter file has taken its place
            if self._still_has(key, version):
                raise
            return False
        return version is None or set(map(_bare, tags)) == {_bare(version)}

    def remove(self, key: str) -> None:
        self._if_there(self._client.delete_object, key)

    def may_pass(self, error: Exception) -> bool:
        from botocore import exceptions

        if isinstance(error, exceptions.ClientError):
            passing = ("RequestTimeout", "ConditionalRequestConflict")
            return _status(error) >= 500 or _status(error) in (408, 429) or _code(error) in passing
        lasting = (exceptions.NoCredentialsError, exceptions.ParamValidationError, exceptions.SSLError, UnicodeError)
        return not isinstance(error, lasting) and not _is_about_a_local_file(error)

    def _create(self, call: Callable[..., Any], **arguments: Any) -> None:
        """Make a call on the condition that its key is free. Older libraries and some services have no conditions."""
        from botocore.exceptions import ClientError, ParamValidationError

        if self._has_conditions:
            try:
                call(IfNoneMatch="*", **arguments)
                return
            except ParamValidationError:
                pass
            except ClientError as error:
                if _status(error) == 412:
                    raise Taken(f"{arguments['Key']} exists") from None
                if _status(error) != 501 and _code(error) != "NotImplemented":
                    raise
        call(**arguments)
        self._has_conditions = False

    def _still_has(self, key: str, version: str | None) -> bool:
        if version is None:
            return True
        item = self.item(key)
        return item is not None and _bare(item.version) == _bare(version)

    def _if_there(self, call: Callable[..., Any], key: str) -> Any:
        try:
            return call(Bucket=self._bucket, Key=key)
        except self._client.exceptions.ClientError as error:
            if _code(error) not in ("NoSuchKey", "404"):
                raise
            return None


class GCS(Store):
    """A bucket of Google Cloud Storage. Without a ``key``, the machine's own identity is used."""

    def __init__(self, key: dict[str, Any] | None, bucket: str, is_anonymous: bool = False) -> None:
        import google.auth
        from google.api_core import exceptions
        from google.cloud import storage

        credentials = google.auth.load_credentials_from_dict(key)[0] if key else None
        client = storage.Client.create_anonymous_client() if is_anonymous else storage.Client(None, credentials)
        self._bucket, self._errors = client.bucket(bucket), exceptions

    def list(self, key: str) -> dict[str, Item]:
        prefix = f"{key}/" if key else ""
        files = ((it.name[len(prefix) :], _of_blob(it)) for it in self._bucket.list_blobs(prefix=prefix))
        return _listing(self, key, files, self._errors.ClientError)

    def item(self, key: str) -> Item | None:
        blob = self._bucket.get_blob(key)
        return _of_blob(blob) if blob else None

    def read(self, key: str) -> bytes | None:
        with contextlib.suppress(self._errors.NotFound):
            return bytes(self._bucket.blob(key).download_as_bytes())
        return None

    def write(self, key: str, content: bytes, once: bool = False) -> None:
        with self._creating(key):
            self._bucket.blob(key).upload_from_string(
                content, _media_type(key), if_generation_match=0 if once else None
            )

    def upload(self, path: Path, key: str, repeat: Repeat) -> None:
        def begin(size: int) -> str:
            with self._creating(key):
                blob = self._bucket.blob(key)
                return str(blob.create_resumable_upload_session(_media_type(key), size, if_generation_match=0))

        def refuse(status: int, text: str) -> None:
            with self._creating(key):
                raise self._errors.from_http_status(status, text)

        to_gcs(path, begin, refuse, repeat)

    def copy(self, source: str, key: str) -> None:
        token = self._bucket.blob(key).rewrite(self._bucket.blob(source))[0]
        while token:
            token = self._bucket.blob(key).rewrite(self._bucket.blob(source), token)[0]

    def download(self, key: str, sink: Sink, size: int, version: str | None) -> bool:
        blob = self._bucket.blob(key)
        blob.download_to_file(sink, raw_download=True)  # it checks the bytes, and keeps the reply's headers
        sent = {str(it) for it in (blob.md5_hash, blob.generation) if it}
        return version is None or not sent or version.split()[0] in sent or self.item(key) == (size, version)

    def remove(self, key: str) -> None:
        with contextlib.suppress(self._errors.NotFound):
            self._bucket.delete_blob(key)

    def may_pass(self, error: Exception) -> bool:
        from google.auth.exceptions import RefreshError

        if isinstance(error, self._errors.ClientError):
            return error.code in (408, 429)
        if isinstance(error, RefreshError):
            return bool(error.retryable)
        return not isinstance(error, UnicodeError) and not _is_about_a_local_file(error)

    @contextlib.contextmanager
    def _creating(self, key: str) -> Iterator[None]:
        try:
            yield
        except self._errors.PreconditionFailed:
            raise Taken(f"{key} exists") from None


def _listing(store: Store, key: str, found: Iterable[tuple[str, Item]], refusal: type[Exception]) -> dict[str, Item]:
    """Return a bucket's listing without the markers of folders, or else the file itself, which takes fewer rights."""
    try:
        files = dict(itertools.islice((it for it in found if it[0][-1:] not in "/"), store.most_listed))
    except refusal as error:
        with contextlib.suppress(refusal):
            if key and not store.may_pass(error) and (single := store.item(key)):
                return {"": single}
        raise
    if not files and key and (single := store.item(key)):
        return {"": single}
    folders = {name[:at] for name in files for at, letter in enumerate(name) if letter == "/"}
    is_cut = len(files) == store.most_listed  # which only its length shows
    return {name: item for name, item in files.items() if item.size or is_cut or name not in folders}


def _media_type(key: str) -> str:
    return mimetypes.guess_type(key)[0] or "application/octet-stream"


def _on_disk(stat: os.stat_result) -> Item:
    return Item(stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}")


def _of_blob(blob: Any) -> Item:
    packing = GZIPPED if (blob.content_encoding or "").lower() == "gzip" else ""
    return Item(blob.size, f"{blob.md5_hash or blob.generation}{packing}")


def _bare(etag: str) -> str:
    """Return an ETag without its quotes and its mark of weakness, which some services give only in some replies."""
    return etag.replace("W/", "", 1).strip('"')


def _status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500))


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _is_about_a_local_file(error: Exception) -> bool:
    return isinstance(error, OSError) and bool(error.errno) and not isinstance(error, (ConnectionError, TimeoutError))
