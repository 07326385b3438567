"""Writes the program that SkyPilot queues on a node for each job: a call of our driver."""

from __future__ import annotations

import math
from typing import Any

from sky.skylet import log_lib

from .layout import HOST, IGNORED_VAR, PACKAGE
from .nodes import Node
from .runner import localise


class DriverCodeGen:
    """Has the methods of SkyPilot's ``TaskCodeGen``, which are called in the order of their definition."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._arguments: dict[str, Any] = {}

    def add_prologue(self, job_id: int) -> None:
        self._arguments["job_id"] = job_id

    def add_setup(self, num_nodes: int, resources_dict: object, *, setup_cmd: str | None, **options: Any) -> None:
        # An interactive shell would complain that it has no terminal, and ignore a cancel.
        command = setup_cmd and localise(self._node, setup_cmd).replace("/bin/bash -i ", "/bin/bash ")
        self._arguments["setup"] = command and log_lib.make_task_bash_script(command, options["env_vars"])

    def add_task(
        self,
        num_nodes: int,
        bash_script: str | None,
        task_name: str | None,
        resources_dict: dict[str, float],
        log_dir: str,
        env_vars: dict[str, str],
    ) -> None:
        gpus = math.ceil(sum(count for name, count in resources_dict.items() if name != "CPU"))
        env = env_vars | {
            "SKYPILOT_NODE_IPS": HOST,
            "SKYPILOT_NODE_RANK": "0",
            "SKYPILOT_NUM_NODES": "1",
            "SKYPILOT_NUM_GPUS_PER_NODE": str(gpus),
            "SKYPILOT_INTERNAL_JOB_ID": str(self._arguments["job_id"]),
        }
        self._arguments |= {
            "name": task_name or "task",
            "run": bash_script and log_lib.make_task_bash_script(bash_script, env),
            "log_dir": log_dir,
            "ignored": env.get(IGNORED_VAR),
        }

    def add_epilogue(self) -> None:
        """The driver records the outcome itself."""

    def build(self) -> str:
        return f"from {PACKAGE} import driver\ndriver.main(**{self._arguments!a})\n"
