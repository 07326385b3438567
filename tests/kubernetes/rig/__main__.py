"""Runs a command beside the Kubernetes rig: `python -m tests.kubernetes.rig run COMMAND`."""

import contextlib

from tests.kubernetes.rig import cgroups
from tests.kubernetes.rig.install import install
from tests.stock.rig import install as stock
from tests.support.rig import Launcher


@contextlib.contextmanager
def prepared():
    cgroups.require_v1()
    environment = stock.install()
    programs = install(environment)
    with cgroups.own() as join:
        yield join, [environment, programs]


if __name__ == "__main__":
    Launcher("kubernetes", prepared, ["--uts", "--ipc", "--cgroup"]).main()
