"""``airflow-sky debug``, ``get`` and ``forget``: the commands about one task instance's last try."""

from __future__ import annotations

import argparse
import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_sky.airflow_api.console import Stderr, add_team, with_airflow
from airflow_sky.errors import SkyError
from airflow_sky.remote.words import size_in_words

if TYPE_CHECKING:
    from airflow_sky.debug.past_try import PastTry


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    def add(name: str, what: str) -> argparse.ArgumentParser:
        where = f"{what[0].upper()}{what[1:]}. Run it where Airflow's database can be reached."
        parser = commands.add_parser(name, help=what, description=where)
        for it in ("DAG_ID", "RUN_ID", "TASK_ID"):
            parser.add_argument(it.lower(), metavar=it)
        parser.add_argument("--map-index", type=int, default=-1, metavar="N", help="of a mapped task")
        add_team(parser)
        return parser

    parser = add("debug", "set a task's last try up again, on a new cluster or in a folder")
    parser.add_argument("--local", type=Path, metavar="DIR", help="set it up in this new folder, and launch nothing")
    parser.add_argument("--idle-minutes", default=30, metavar="N", help="until the cluster goes (default: 30)")
    parser.add_argument("--rank", type=int, metavar="N", help="with num_jobs (default: the one that has failed)")
    parser.add_argument("--dag-folder", type=Path, metavar="DIR", help="the DAG file's folder, if the worker's differs")
    parser.set_defaults(run=_debug)
    parser = add("get", "download a task's outputs, its partial outputs or its checkpoint")
    parser.add_argument("name", nargs="?", metavar="NAME", help="an output's name, or `checkpoint` (default: all)")
    parser.add_argument("--to", type=Path, default=Path(), metavar="DIR", help="the folder for them (default: .)")
    parser.add_argument("--rank", type=int, metavar="N", help="with num_jobs (default: all)")
    parser.set_defaults(run=_get)
    add("forget", "remove a task's checkpoints, so that it starts afresh when it is cleared").set_defaults(run=_forget)


@contextlib.contextmanager
def _past_try(args: argparse.Namespace) -> Iterator[PastTry]:
    with with_airflow(args.team) as airflow:
        from airflow_sky.compat import TaskKey
        from airflow_sky.debug.past_try import PastTry
        from airflow_sky.remote.transfer import TransferError

        try:
            yield PastTry.find(TaskKey.of(args), airflow)
        except (OSError, TransferError) as error:
            raise SkyError(f"{error}.") from None


def _debug(args: argparse.Namespace) -> int:
    with _past_try(args) as past:
        from airflow_sky.airflow_api import arguments
        from airflow_sky.debug import cluster, local
        from airflow_sky.debug.stage import PastStage
        from airflow_sky.jobs.backends.cluster_machines import shell_line

        log, idle_minutes = Stderr(), arguments.count("--idle-minutes", args.idle_minutes)
        dag_folder = args.dag_folder and args.dag_folder.absolute()
        stage = PastStage(past, replay := past.replay(), past.stage, past.rank(args.rank), dag_folder)
        log.info("Setting up %s%s.", past, f", stage {past.stage + 1}" if len(replay.stages) > 1 else "")
        for change in list(stage.changes()) or ["Nothing has changed since the try."]:
            log.info("%s", change)
        if args.local:
            lines, run = [], shlex.quote(str(local.set_up_here(stage, args.local.absolute(), log)))
        else:
            name, run = cluster.set_up_on_a_cluster(stage, idle_minutes, log), cluster.RUN
            lines = [f"Open a shell:   {shell_line(name)}", f"Take it down:   sky down {name}"]
    on_each = " (on each node)" if stage.task.get("num_nodes", 1) > 1 and not args.local else ""
    lines[1:1] = [
        f"Run the job:    bash {run}{on_each}",
        *([f"Under pdb:      bash {run} --pdb"] if replay.call else ()),
    ]
    print(*lines, sep="\n")
    return 0


def _get(args: argparse.Namespace) -> int:
    with _past_try(args) as past:
        from airflow_sky.debug.downloads import downloads_of

        downloads = downloads_of(past, args.name, args.rank, Stderr())
        for it in downloads:
            it.to(args.to / it.name)
    print(*(args.to / it.name for it in downloads), sep="\n")
    return 0


def _forget(args: argparse.Namespace) -> int:
    with _past_try(args) as past:
        from airflow_sky.debug.downloads import forget_checkpoints

        size = forget_checkpoints(past, Stderr())
    print(f"Removed {size_in_words(size)}. Task {past} starts afresh when it is cleared.")
    return 0
