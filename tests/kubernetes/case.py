"""A stock test's case whose tasks ask for small pods, and which fails if it leaves one."""

import subprocess
import sys
from pathlib import Path

from airflow_sky.operators import (
    SkyClusterJobOperator,
    SkyJobOperator,
    SkyPoolApplyOperator,
    SkyServiceApplyOperator,
)
from tests.kubernetes.rig.kubectl import kubectl
from tests.stock import case
from tests.support.waiting import wait_for

SMALL = {"cpus": 0.2, "memory": 1}  # The node has only this machine's cores.


class Case(case.Case):
    def __exit__(self, kind, error, traceback):
        super().__exit__(kind, error, traceback)
        if not error:
            wait_for(lambda: not self.pods(), f"the pods of {self.title} to go", 60, 2)
            assert self.name not in kubectl("get", "services")

    def task(self, kind, sky_resources=(), **options):
        if kind is SkyClusterJobOperator:
            options = {"cluster": self.name, "down": True} | options
        launches = kind in (SkyJobOperator, SkyClusterJobOperator, SkyPoolApplyOperator, SkyServiceApplyOperator)
        if launches and not (kind is SkyJobOperator and "sky_pool" in options):
            options["sky_resources"] = SMALL | dict(sky_resources)
        return super().task(kind, **options)

    def pods(self):
        return self.rig.pods(self.name)

    def set_extra(self, **extra):
        self.connect("api", conn_type="skypilot", host=self.proxy.url, extra=extra)

    def wait_for_log(self, text, *tasks):
        self.wait_for(lambda: text in self.log.text, repr(text), *tasks)

    def command(self, *arguments):
        """Run `airflow-sky` on this case's connection."""
        program = Path(sys.executable).with_name("airflow-sky")
        return subprocess.run([program, *arguments, "--conn-id", self.conn_id], capture_output=True, text=True)
