"""Writes the program that SkyPilot queues on a cluster's head for each job: a call of our driver."""

from __future__ import annotations

import math
from typing import Any

from sky.skylet import log_lib
from sky.utils import accelerator_registry

from .layout import IGNORED_VAR, PACKAGE
from .nodes import Node
from .runner import localise

_RANK_VAR = "SKYPILOT_NODE_RANK"


class DriverCodeGen:
    """Has the methods of SkyPilot's ``TaskCodeGen``, which are called in the order of their definition."""

    def __init__(self, head: Node) -> None:
        self._head = head
        self._nodes: list[tuple[Node, str]] = []
        self._arguments: dict[str, Any] = {"setups": []}

    def set_per_ip_env_vars(self, variables: object) -> None:
        """Do nothing, since only a TPU slice on Kubernetes has any."""

    def add_prologue(self, job_id: int) -> None:
        self._arguments["job_id"] = job_id

    def add_setup(self, num_nodes: int, resources_dict: object, *, setup_cmd: str | None, **options: Any) -> None:
        ips = options["stable_cluster_internal_ips"]
        self._nodes = [(self._head.sibling(index), ip) for index, ip in enumerate(ips)]
        if not setup_cmd:
            return
        env = options["env_vars"] | {"SKYPILOT_NUM_NODES": str(num_nodes)}
        # An interactive shell would complain that it has no terminal, and ignore a cancel.
        command = setup_cmd.replace("/bin/bash -i ", "/bin/bash ")
        self._arguments["setups"] = [  # On every node of the cluster, even if the task runs on fewer.
            _part(node, ip, "setup ", f"{options['log_dir']}/setup.log")
            | {"script": log_lib.make_task_bash_script(localise(node, command), env)}
            for node, ip in self._nodes
        ]

    def add_task(
        self,
        num_nodes: int,
        bash_script: str | None,
        task_name: str | None,
        resources_dict: dict[str, float],
        log_dir: str,
        env_vars: dict[str, str],
    ) -> None:
        chosen = self._nodes[:num_nodes]
        env = {name: value for name, value in env_vars.items() if name != _RANK_VAR} | {
            "SKYPILOT_NODE_IPS": "\n".join(ip for _, ip in chosen),
            "SKYPILOT_NUM_NODES": str(num_nodes),
            "SKYPILOT_NUM_GPUS_PER_NODE": str(_gpus(resources_dict)),
            "SKYPILOT_INTERNAL_JOB_ID": str(self._arguments["job_id"]),
        }
        ranks = []
        for rank, (node, ip) in enumerate(chosen):
            if len(self._nodes) == 1:
                part = _part(node, ip, f"{task_name or 'task'}, ", f"{log_dir}/run.log")
            else:  # The task's name is then not shown.
                part = _part(node, ip, f"{node.role}, rank={rank}, ", f"{log_dir}/{rank}-{node.role}.log")
            part["env"][_RANK_VAR] = str(rank)
            ranks.append(part)
        self._arguments |= {
            "run": bash_script and log_lib.make_task_bash_script(bash_script, env),
            "ranks": ranks,
            "ignored": env.get(IGNORED_VAR),
        }

    def add_epilogue(self) -> None:
        """Do nothing, since the driver records the outcome itself."""

    def build(self) -> str:
        return f"from {PACKAGE} import driver\ndriver.main(**{self._arguments!a})\n"


def _part(node: Node, ip: str, label: str, log: str) -> dict[str, Any]:
    """Describe a ``gang.Part``, without its script. Ray shows the address of every node except the driver's own."""
    env = {"HOME": str(node.home), "TMPDIR": str(node.tmp)}
    return {"env": env, "log": log, "before": label, "after": f", ip={ip}" if node.index else ""}


def _gpus(demands: dict[str, float]) -> int:
    other = accelerator_registry.is_schedulable_non_gpu_accelerator
    return math.ceil(sum(count for name, count in demands.items() if name != "CPU" and not other(name)))
