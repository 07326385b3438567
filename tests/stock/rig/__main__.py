"""Runs a command beside a rig: `python -m tests.stock.rig COMMAND`.

run COMMAND    start a rig, run the command in its namespaces, and end the rig
up             start a rig and keep it until Ctrl-C or `down`
enter COMMAND  run a command in the namespaces of the rig that `up` keeps
down           end that rig
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.stock.rig.install import install

KEPT = Path("build/stock/rig.pid")
_UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
_INIT = ["bash", "-c", '"$@" <&0 & wait $!', "init"]  # The first process of a PID namespace must reap its orphans.


def run(*command, keep=False):
    inside = [sys.executable, "-m", "tests.stock.rig.inside", str(install()), *command]
    # If this process is killed, so is unshare, and with it everything in the rig.
    rig = psutil.Popen(["setpriv", "--pdeathsig", "KILL", *_UNSHARE, *_INIT, *inside])
    try:
        if keep:
            KEPT.parent.mkdir(parents=True, exist_ok=True)
            KEPT.write_text(f"{rig.pid} {rig.create_time()}")
        return rig.wait()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def up():
    return run("sleep", "infinity", keep=True)


def enter(*command):
    [init] = _kept().children()
    return subprocess.call(["nsenter", f"--target={init.pid}", "--net", "--pid", "--mount", "--wd", *command])


def down():
    _kept().kill()


def _kept():
    with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
        pid, created = KEPT.read_text().split()
        if abs((rig := psutil.Process(int(pid))).create_time() - float(created)) < 2:
            return rig
    sys.exit("No rig is up. Start one with `make stock-up`.")


if __name__ == "__main__":
    action = {"run": run, "up": up, "enter": enter, "down": down}.get("".join(sys.argv[1:2]))
    if not action:
        sys.exit(__doc__)
    if os.geteuid():
        sys.exit("The stock tier needs root: it makes network, PID and mount namespaces, and runs an sshd in each.")
    sys.exit(action(*sys.argv[2:]))
