"""Memory and time to upload a folder of 1 GB, beside an upload of one small file."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from _common import sandbox, scratch, sized


def upload(url, folder):
    import asyncio
    import logging

    from airflow_sky.client.rest import RestClient
    from airflow_sky.client.server import Identity, Server
    from airflow_sky.jobs.backends.upload import prepare
    from airflow_sky.spec.load import load_spec

    async def send():
        client = RestClient(Server(url), Identity(), logging.getLogger())
        _, blob_id = await prepare(client, load_spec("workdir: .", base_dir=Path(folder)), "a job")
        assert await client.has_blob(blob_id)

    started = time.perf_counter()
    asyncio.run(send())
    print(
        f"{time.perf_counter() - started:.1f} s, peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB"
    )


def main():
    with scratch() as root, sandbox(root) as box:
        (folder := root / "files").mkdir()
        for sizes in ([100], sized([500_000_000] + [100_000] * 5000, [1_000_000] * 2)):
            for index, size in enumerate(sizes):
                with open(folder / str(index), "wb") as file:
                    file.writelines(os.urandom(min(size, 10**6)) for _ in range(0, size, 10**6))
            print(f"upload of {sum(sizes) / 1e6:.0f} MB in {len(sizes):,} files: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, box.status().url, folder], check=True)


if __name__ == "__main__":
    upload(*sys.argv[1:]) if sys.argv[1:] else main()
