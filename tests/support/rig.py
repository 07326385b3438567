"""Runs a command beside a rig, which is a set of servers in namespaces of their own.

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

_INIT = ["bash", "-c", '"$@" <&0 & wait $!', "init"]  # The first process of a PID namespace must reap its orphans.


class Launcher:
    """`prepared` is a context manager. It gives what to put before `unshare`, and the arguments of `inside`."""

    def __init__(self, tier, prepared, namespaces=()):
        self._tier, self._prepared, self._namespaces = tier, prepared, ["--net", "--pid", "--mount", *namespaces]
        self._kept = Path(f"build/{tier}/rig.pid")

    def main(self):
        action = {"run": self.run, "up": self.up, "enter": self.enter, "down": self.down}.get("".join(sys.argv[1:2]))
        if not action:
            sys.exit(__doc__)
        if os.geteuid():
            sys.exit(f"`make test-{self._tier}` needs root: it makes network, PID and mount namespaces.")
        sys.exit(action(*sys.argv[2:]))

    def run(self, *command, keep=False):
        with self._prepared() as (prefix, arguments):
            unshare = ["unshare", *self._namespaces, "--mount-proc", "--kill-child"]
            inside = [sys.executable, "-m", f"tests.{self._tier}.rig.inside", *arguments, *command]
            # If this process is killed, so is unshare, and with it everything in the rig.
            rig = psutil.Popen([*prefix, "setpriv", "--pdeathsig", "KILL", *unshare, *_INIT, *inside])
            try:
                if keep:
                    self._kept.parent.mkdir(parents=True, exist_ok=True)
                    self._kept.write_text(f"{rig.pid} {rig.create_time()}")
                return rig.wait()
            except KeyboardInterrupt:
                rig.kill()
                return 128 + signal.SIGINT

    def up(self):
        return self.run("sleep", "infinity", keep=True)

    def enter(self, *command):
        [init] = self._find().children()
        return subprocess.call(["nsenter", f"--target={init.pid}", *self._namespaces, "--wd", *command])

    def down(self):
        self._find().kill()

    def _find(self):
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            pid, created = self._kept.read_text().split()
            if abs((rig := psutil.Process(int(pid))).create_time() - float(created)) < 2:
                return rig
        sys.exit(f"No rig is up. Start one with `make {self._tier}-up`.")
