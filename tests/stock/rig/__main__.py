"""Runs a command beside the stock rig: `python -m tests.stock.rig run COMMAND`."""

import contextlib

from tests.stock.rig.install import install
from tests.support.rig import Launcher

if __name__ == "__main__":
    Launcher("stock", lambda: contextlib.nullcontext(([], [install()]))).main()
