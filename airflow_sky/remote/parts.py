"""Moves a large file to or from a bucket. Each part is a call of its own, so a transfer goes on where it broke off."""

from __future__ import annotations

import base64
import contextlib
import errno
import importlib
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, Iterable, TypeVar

T = TypeVar("T")
Repeat = Callable[[Callable[[], Any]], Any]  # makes a call until it works, or gives up

BLOCK, PART = 1 << 20, 8 << 20
FILES_AT_ONCE = 8
PARTS_AT_ONCE = 8
_MOST_PARTS = 10_000
_TIMEOUT = 60
_GOES_ON = 308
_READS_OF_A_PART = 5


def to_s3(client: Any, path: Path, where: dict[str, str], complete: Callable[..., None], repeat: Repeat) -> None:
    """Upload a file to the ``Bucket`` and the ``Key`` that ``where`` has."""
    chunk = importlib.import_module("s3transfer.utils").ReadFileChunk  # it holds no part in memory
    size, tags = path.stat().st_size, {}
    part = max(PART, -(-size // _MOST_PARTS))
    upload = {**where, "UploadId": repeat(lambda: client.create_multipart_upload(**where))["UploadId"]}

    def send(number: int) -> None:
        with chunk.from_filename(str(path), (number - 1) * part, part) as body:
            tags[number] = client.upload_part(PartNumber=number, Body=body, **upload)["ETag"]

    try:
        each(lambda number: repeat(lambda: send(number)), range(-(-size // part), 0, -1), PARTS_AT_ONCE)
        parts = {"Parts": [{"PartNumber": number, "ETag": tags[number]} for number in sorted(tags)]}
        repeat(lambda: complete(MultipartUpload=parts, **upload))
    except Exception:
        with contextlib.suppress(Exception):
            client.abort_multipart_upload(**upload)
        raise


def from_s3(client: Any, where: dict[str, str], size: int, write: Callable[[bytes], object]) -> set[str]:
    """Download a file's parts side by side, and write them in order. Return the ETags that they came with."""
    tags: set[str] = set()
    waiting: deque[Future[list[bytes]]] = deque()

    def fetch(start: int, reads_left: int = _READS_OF_A_PART) -> list[bytes]:
        reply = client.get_object(Range=f"bytes={start}-{min(start + PART, size) - 1}", **where)
        tags.add(reply["ETag"])
        try:
            with contextlib.closing(reply["Body"]) as body:
                return list(body.iter_chunks(BLOCK))  # a whole part at once would be held twice
        except Exception:  # boto3 repeats a request, but not the read of its body
            if reads_left == 1:
                raise
        return fetch(start, reads_left - 1)

    with ThreadPoolExecutor(PARTS_AT_ONCE) as threads:
        for start in range(0, size, PART):
            waiting.append(threads.submit(fetch, start))
            while len(waiting) == PARTS_AT_ONCE or (waiting and start + PART >= size):
                for block in waiting.popleft().result():
                    write(block)
    return tags


def to_gcs(path: Path, begin: Callable[[int], str], refuse: Callable[[int, str], None], repeat: Repeat) -> None:
    """Upload a file to the URL that ``begin`` gives for its size. ``refuse`` raises the error for a reply."""
    import requests

    size, crc32c = path.stat().st_size, importlib.import_module("google_crc32c")
    checksum = crc32c.Checksum() if crc32c.implementation == "c" else None  # in Python it would take hours
    url, done, is_sure = repeat(lambda: begin(size)), 0, True

    def send() -> tuple[Any, int]:
        """Send the next part, and return how much has arrived. After a failure, ask for that first."""
        nonlocal is_sure
        while True:
            part, was_sure, is_sure = os.pread(file.fileno(), min(PART, size - done) * is_sure, done), is_sure, False
            span = f"{done}-{done + len(part) - 1}" if part else "*"
            reply = http.put(url, part, headers={"Content-Range": f"bytes {span}/{size}"}, timeout=_TIMEOUT)
            if not reply.ok:
                refuse(reply.status_code, reply.text[:200])
            last, is_sure = reply.headers.get("Range", "-1").rpartition("=0-")[2], True
            arrived = int(last) + 1 if reply.status_code == _GOES_ON else size
            if arrived > done:
                return reply, arrived
            if was_sure:
                raise ConnectionError("the store has kept nothing of a part") if part else _changed(path)

    with path.open("rb") as file, requests.Session() as http:
        while done < size:
            reply, arrived = repeat(send)
            if checksum:
                checksum.update(os.pread(file.fileno(), arrived - done, done))
            done = arrived
    if checksum and reply.json().get("crc32c") not in (None, base64.b64encode(checksum.digest()).decode()):
        raise _changed(path)


def _changed(path: Path) -> OSError:
    return OSError(errno.EIO, "The store has not got what the file now holds", str(path))


def each(work: Callable[[T], None], items: Iterable[T], at_once: int = FILES_AT_ONCE) -> None:
    """Do the work for several items at once, from the last, and start no more after one has failed."""
    left = list(items)

    def drain() -> None:
        try:
            while True:
                try:
                    item = left.pop()
                except IndexError:
                    return
                work(item)
        finally:
            left.clear()

    if len(left) <= 1:  # a thread costs more than a small file
        return drain()
    with ThreadPoolExecutor(at_once) as threads:
        for running in [threads.submit(drain) for _ in range(min(at_once, len(left)))]:
            running.result()
