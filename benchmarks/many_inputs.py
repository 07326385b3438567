"""How the time for a job's inputs grows with their number, and what a job's own home costs. The store is a folder."""

import os
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from _common import scratch, sized

from airflow_sky.remote.parts import FILES_AT_ONCE
from airflow_sky.remote.saving import save_alone
from airflow_sky.remote.store_urls import StoreUrl, execution_folder
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import Transfer
from airflow_sky.spec.files import Files
from airflow_sky.store.arguments import read_inputs


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def on_worker(store, given):
    """Check the inputs, and describe each as the cache does."""
    from airflow_sky.store.access import StoreAccess

    started, access = time.perf_counter(), StoreAccess(store, {})
    inputs = read_inputs(given, False, access.for_node)
    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        list(threads.map(lambda place: access.transfer(place).describe(place).digest, inputs.values()))
    return inputs, time.perf_counter() - started


def on_node(store, inputs, home, shared):
    (home / "sky_workdir").mkdir(parents=True, exist_ok=True)
    (script := home.parent / "script").write_text(Files(store, store, 1, 0, inputs, shared=shared).around("true", 0, 1))
    env = {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    os.sync()
    started = time.perf_counter()
    subprocess.run(["bash", script], env=env, cwd=home / "sky_workdir", stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def many(root, store, count):
    folder = fill(root / f"files{count}", map(str, range(count)))
    rank = execution_folder(store, "dag", "task", uuid.uuid4().hex[:16]) / 0
    output = rank / "out"
    save_alone(Transfer(Disk(), 0, print), rank, {"out": folder})
    for title, given in {
        "keys of inputs": {f"~/in/{it}": f"file://{folder}/{it}" for it in range(count)},
        "files picked from one output, as a list": {"~/in": [str(output / it) for it in range(count)]},
    }.items():
        inputs, worker = on_worker(store, given)
        alone, shared = (on_node(store, inputs, root / uuid.uuid4().hex, it) for it in (False, True))
        print(f"{count:,} {title}: worker {worker:.2f} s, node {alone:.2f} s, shared node {shared:.2f} s")


def own_home(root, store, count):
    inputs, _ = on_worker(store, {"data": f"file://{fill(root / 'one', ['file'])}"})
    home = root / "home"
    print(f"a job on a shared node with an empty home: {on_node(store, inputs, home, True):.2f} s")
    fill(home / "venv", ["pyvenv.cfg", *(f"lib/{it // 50}/{it}.py" for it in range(count))])
    fill(home / "sky_workdir/images", (f"{it // 500}/{it}.jpg" for it in range(count)))
    print(f"with an environment and a dataset of {count:,} files each: {on_node(store, inputs, home, True):.2f} s")
    fill(home / "repo", (f"{it // 20}/{it}.py" for it in range(count // 10)))
    print(f"and with {count // 10:,} files of code: {on_node(store, inputs, home, True):.2f} s")


def main():
    with scratch() as root:
        (root / "store").mkdir()
        store = StoreUrl.parse(f"file://{root}/store")
        for count in sized((1_000, 10_000), (10,)):
            many(root, store, count)
        own_home(root, store, sized(100_000, 100))


if __name__ == "__main__":
    main()
