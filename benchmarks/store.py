"""Time and memory to save and fetch 1 GB through S3 on loopback, beside boto3 alone; and the time of a cache hit.

It needs SeaweedFS's `weed` on the PATH, since moto is far slower than any client. `--megabytes` sets another size.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import uuid
from functools import partial
from pathlib import Path

from _common import IS_TINY, scratch, sized

# What `aws s3 cp --recursive` does, with its defaults.
BARE = """
import os, sys, boto3
from boto3.s3.transfer import TransferConfig, create_transfer_manager
way, endpoint, prefix, folder = sys.argv[1:]
client = boto3.client("s3", endpoint_url=endpoint)
with create_transfer_manager(client, TransferConfig()) as manager:
    if way == "save":
        moves = [manager.upload(f"{folder}/{name}", "store", f"{prefix}/{name}") for name in os.listdir(folder)]
    else:
        class Sized:
            def __init__(self, item):
                self.item = item
            def on_queued(self, future, **_):
                future.meta.provide_transfer_size(self.item["Size"])
                future.meta.provide_object_etag(self.item["ETag"])
        os.mkdir(folder)
        pages = client.get_paginator("list_objects_v2").paginate(Bucket="store", Prefix=f"{prefix}/")
        items = [(item, f"{folder}/{os.path.basename(item['Key'])}") for page in pages for item in page["Contents"]]
        moves = [manager.download("store", item["Key"], path, subscribers=[Sized(item)]) for item, path in items]
    for move in moves:
        move.result()
"""
# A child's peak memory starts at its parent's, so a small process stands between.
MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)
"""
HIT = """
import json, sys, time
from airflow.sdk import DAG
from airflow_sky.operators import SkyClusterJobOperator
from tests.support.tasks import execute, keep_xcoms_here
keep_xcoms_here(setattr)
options = {"cluster": "warm", "cache": "v1", "ignore_changes": ["warm"], **json.loads(sys.argv[1])}
task = SkyClusterJobOperator(task_id="task", dag=DAG("dag"), **options)
started = time.perf_counter()
cached = execute(task)["cached"]
print("\\n", json.dumps([cached, time.perf_counter() - started]))
"""


@contextlib.contextmanager
def seaweed(folder):
    from tests.support.stores import S3Store
    from tests.support.waiting import free_port, wait_for

    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = [f"-{name}={port}" for name, port in ports.items()]
    options += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0", "-master.telemetry=false"]
    folder.mkdir()
    keys = {"AWS_ACCESS_KEY_ID": "an-access-key", "AWS_SECRET_ACCESS_KEY": "a-very-secret-key"}
    command = ["weed", "server", f"-dir={folder}", "-volume.max=100", "-master.volumeSizeLimitMB=2000", *options]
    with subprocess.Popen(command, cwd=folder, env=os.environ | keys, stderr=subprocess.DEVNULL) as server:

        def bucket():
            with contextlib.suppress(Exception):
                store = S3Store(f"http://127.0.0.1:{ports['s3.port']}")
                store.put(f"{store.url}/ready", bytes(100_000))
                return store

        try:
            yield wait_for(bucket, "SeaweedFS", 120, 1)
        finally:
            server.kill()


def transfers(store, home, count, megabytes, runs):
    from airflow_sky.remote.store_urls import StoreUrl, execution_folder
    from airflow_sky.spec.files import Files

    def measure(*command):
        os.sync()
        env = store.env | {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        env["AWS_REQUEST_CHECKSUM_CALCULATION"] = "when_required"
        said = subprocess.check_output([sys.executable, "-S", "-c", MEASURE, *map(str, command)], env=env, cwd=home)
        shutil.rmtree(home / "in", ignore_errors=True)
        return [float(number) for number in said.split()]

    def ours(folder, **files):
        (home / "script").write_text(Files(place, folder, 1, 0, **files).around("true", 0, 1))
        return measure("bash", home / "script")

    (home / "out").mkdir(parents=True)
    for index in range(count):
        with open(home / f"out/{index}", "wb") as file:
            size = megabytes * 10**6 // count
            file.writelines(os.urandom(min(size, 10**6)) for _ in range(0, size, 10**6))
    place, found = StoreUrl.parse(store.url)._replace(endpoint=store.endpoint), {"save": [], "fetch": []}
    for run in range(runs):
        folder, bare = execution_folder(place, "dag", "task", uuid.uuid4().hex[:16]), [sys.executable, "-c", BARE]
        prefix, output = uuid.uuid4().hex, folder / 0 / "out"
        ways = ("save", {"outputs": {"out": "~/out"}}, "out"), ("fetch", {"inputs": {"~/in": output}}, "in")
        for way, files, local in ways:
            sides = [partial(ours, folder, **files), partial(measure, *bare, way, store.endpoint, prefix, home / local)]
            order = -1 if run % 2 else 1  # whichever goes first finds colder caches
            mine, theirs = [side() for side in sides[::order]][::order]
            found[way].append(mine + theirs)
    shutil.rmtree(home)
    for way, rows in found.items():
        seconds, memory, bare_seconds, bare_memory = zip(*rows, strict=True)
        seconds, bare_seconds = statistics.median(seconds), statistics.median(bare_seconds)
        print(
            f"{way} {megabytes} MB in {count} files: {seconds:.1f} s, peak {max(memory):.0f} MB; "
            f"boto3 alone {bare_seconds:.1f} s, peak {max(bare_memory):.0f} MB; ratio {seconds / bare_seconds:.2f}"
        )
    return str(output)


def cache_hits(store, root, source, count, runs):
    from airflow_sky.sandbox import Sandbox
    from tests.support.stores import NO_METADATA

    box = Sandbox(root / "sky")
    try:
        connection = {"conn_type": "skypilot", "host": box.up(port=0).url, "extra": {"store": store.url}}
        env = os.environ | NO_METADATA | {"AIRFLOW_HOME": str(root / "airflow")}
        env |= {
            "AIRFLOW_CONN_SKYPILOT_DEFAULT": json.dumps(connection),
            "AIRFLOW_CONN_AWS": json.dumps(store.connection),
        }
        for files in (1, count):
            run = f"mkdir ~/out; cd ~/out; seq {files} | xargs touch"
            task = {"spec": {"run": run}, "inputs": {"~/in": source}, "outputs": {"out": "~/out"}, "poll_interval": 1}
            command = [
                sys.executable,
                "-c",
                HIT,
                json.dumps(task | {"credentials": {"aws": "aws"}, "envs": NO_METADATA}),
            ]
            said = [subprocess.check_output(command, env=env, cwd=Path(__file__).parents[1]) for _ in range(1 + runs)]
            (_, miss), *hits = [json.loads(it.splitlines()[-1]) for it in said]
            assert all(cached for cached, _ in hits)
            hit = statistics.median(seconds for _, seconds in hits)
            print(
                f"cache hit with an input of {count} files and an output of {files}: {hit:.2f} s; a miss {miss:.0f} s"
            )
    finally:
        box.down()


def main():
    from tests.support.stores import s3_server

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=sized(1000, 1))
    parser.add_argument("--runs", type=int, default=sized(5, 1))
    parser.add_argument("--one-file", action="store_true", help="leave out the many files and the cache")
    args = parser.parse_args()
    if not (IS_TINY or shutil.which("weed")):
        print("Skipped: this needs SeaweedFS's `weed` on the PATH. conda-forge has it, as seaweedfs.", file=sys.stderr)
        return
    with scratch() as root, s3_server() if IS_TINY else seaweed(root / "weed") as store:
        transfers(store, root / "home", 1, args.megabytes, args.runs)
        if not args.one_file:
            output = transfers(store, root / "home", count := 5 * args.megabytes, args.megabytes, args.runs)
            cache_hits(store, root, output, count, args.runs)


if __name__ == "__main__":
    main()
