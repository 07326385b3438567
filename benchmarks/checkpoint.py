"""Time, memory and idle CPU for a 2 GB checkpoint through S3 on loopback, beside boto3 alone.

It needs SeaweedFS's `weed` on the PATH. `--megabytes` sets another size.
"""

import argparse
import contextlib
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
import uuid
from functools import partial
from pathlib import Path

import psutil
from _common import IS_TINY, scratch, sized
from store import BARE, MEASURE, seaweed

IDLE, FILES = sized(30, 1), sized(1000, 2)


def keeper_of(job):
    """Return the process that saves the checkpoint, once it has started."""
    for _ in range(1000):
        for child in psutil.Process(job.pid).children(True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "beside" in child.cmdline():
                    return child
        time.sleep(0.01)
    raise TimeoutError("Nothing saves the checkpoint.")


def peak(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1e3


def measure(store, home, megabytes, runs):
    from airflow_sky.remote.store_urls import StoreUrl, checkpoint_folder, execution_folder
    from airflow_sky.spec.files import Checkpoint, Files

    place = StoreUrl.parse(store.url)._replace(endpoint=store.endpoint)
    env = store.env | {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    env["AWS_REQUEST_CHECKSUM_CALCULATION"] = "when_required"

    def script(key, run):
        folder, checkpoint = execution_folder(place, "dag", "task", key), checkpoint_folder(place, "dag", "task", key)
        (home / "script").write_text(
            Files(place, folder, 1, 0, checkpoint=Checkpoint("~/ckpt", checkpoint)).around(run, 0, 1)
        )
        return ["bash", home / "script"]

    def timed(*command):
        os.sync()
        said = subprocess.check_output([sys.executable, "-S", "-c", MEASURE, *map(str, command)], env=env, cwd=home)
        return [float(number) for number in said.split()]

    def save(key):
        """From the program's failure, until the save is there. Python's start counts."""
        os.sync()
        run = "ln ~/made/model ~/ckpt/; echo written; exit 3"
        with subprocess.Popen(script(key, run), env=env, cwd=home, stdout=subprocess.PIPE, text=True) as job:
            assert "written\n" in iter(job.stdout.readline, "")
            began, memory = time.perf_counter(), 0
            keeper = keeper_of(job)
            with contextlib.suppress(OSError, IndexError):
                while True:
                    memory = peak(keeper)
                    time.sleep(0.05)
            seconds = time.perf_counter() - began
            assert "is up to date" in job.stdout.read()
        shutil.rmtree(home / "ckpt")
        return [seconds, memory]

    def restore(key):
        """From the job's start, until the program's first line."""
        job = script(key, "touch ~/running; exit 3")[1]
        _, memory = timed("bash", "-c", f"touch ~/began; bash {job}; [ -s ~/ckpt/model ]")
        shutil.rmtree(home / "ckpt")
        return [(home / "running").stat().st_mtime - (home / "began").stat().st_mtime, memory]

    def bare(way, key, folder):
        found = timed(sys.executable, "-c", BARE, way, store.endpoint, key, home / folder)
        shutil.rmtree(home / "in", ignore_errors=True)
        return found

    (home / "made").mkdir(parents=True)
    with open(home / "made/model", "wb") as file:
        file.writelines(os.urandom(10**6) for _ in range(megabytes))
    found = {"save": [], "restore": []}
    for run in range(runs):
        key, order = uuid.uuid4().hex[:16], -1 if run % 2 else 1  # whichever goes first finds colder caches
        for way, ours, theirs in (("save", save, ("save", key, "made")), ("restore", restore, ("fetch", key, "in"))):
            mine, others = [side() for side in [partial(ours, key), partial(bare, *theirs)][::order]][::order]
            found[way].append(mine + others)
        for name in store.names("s3://store/sky/runs") if run + 1 < runs else ():
            store.delete(f"s3://store/sky/runs/{name}")
        store.delete(f"s3://store/{key}/model")
    for way, rows in found.items():
        seconds, memory, bare_seconds, bare_memory = zip(*rows, strict=True)
        seconds, bare_seconds = statistics.median(seconds), statistics.median(bare_seconds)
        print(
            f"{way} {megabytes} MB: {seconds:.1f} s, peak {max(memory):.0f} MB; "
            f"boto3 alone {bare_seconds:.1f} s, peak {max(bare_memory):.0f} MB; ratio {seconds / bare_seconds:.2f}"
        )
    for count in (0, FILES):
        run = f"cd ~/ckpt; seq 0 {count} | xargs touch; sleep 600"
        with subprocess.Popen(
            script(key, run), env=env, cwd=home, stdout=subprocess.PIPE, text=True, start_new_session=True
        ) as job:
            next(it for it in job.stdout if "saved the checkpoint" in it)
            keeper = keeper_of(job)
            time.sleep(2)
            print(
                f"while nothing changes, with {count} more files: {keeper.cpu_percent(IDLE):.2f}% of a core", flush=True
            )
            os.killpg(job.pid, signal.SIGKILL)


def main():
    from tests.support.stores import s3_server

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=sized(2000, 1))
    parser.add_argument("--runs", type=int, default=sized(4, 1))
    args = parser.parse_args()
    if not (IS_TINY or shutil.which("weed")):
        print("Skipped: this needs SeaweedFS's `weed` on the PATH. conda-forge has it, as seaweedfs.", file=sys.stderr)
        return
    with scratch() as root, s3_server() if IS_TINY else seaweed(root / "weed") as store:
        measure(store, root / "home", args.megabytes, args.runs)


if __name__ == "__main__":
    main()
