"""``airflow-sky render``: what would be sent for a task file. It needs neither a server nor Airflow's database."""

from __future__ import annotations

import argparse
import os
import sys

from airflow_sky.airflow_api.console import Stderr
from airflow_sky.errors import SkyConfigError


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("render", help="print what would be sent for a task file, with secrets hidden")
    parser.add_argument("file", metavar="FILE", help="a path or a URL")
    for flag in ("--env", "--secret"):
        parser.add_argument(
            flag, action="append", default=[], metavar="K=V", help="set a variable; K alone takes its value from here"
        )
    parser.add_argument("--base-dir", metavar="DIR", help="where relative paths start (default: the file's folder)")
    parser.add_argument("--env-file", metavar="FILE", help="take variables from a dotenv file")
    parser.add_argument("--workdir", metavar="DIR", help="upload this folder in place of the file's workdir")
    parser.add_argument("--files", action="store_true", help="list the files that would be uploaded, and not the task")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from airflow_sky.client.masking import Masker
    from airflow_sky.jobs.launch.source import find_spec
    from airflow_sky.spec.bundle import Bundle
    from airflow_sky.spec.load import Overrides

    log = Stderr()
    overrides = Overrides(_pairs("--env", args.env), _pairs("--secret", args.secret), workdir=args.workdir)
    spec = find_spec(args.file, None, overrides, log, base_dir=args.base_dir, env_file=args.env_file)
    mask = Masker(secret for secret in spec.secrets if len(secret) > 4)  # a secret "1" is not behind every 1
    try:
        bundle = Bundle(spec.sources)
    except SkyConfigError as error:
        raise SkyConfigError(mask(str(error))) from None
    for line in bundle.describe():
        log.info("It would upload %s.", mask(line))
    if args.files:
        text = "".join(f"{mask(path)}\n" for path in bundle.paths())
    else:
        text = spec.completed().hidden(mask).to_yaml("named-after-its-task", {})
    sys.stdout.buffer.write(text.encode())  # YAML is UTF-8 in any locale
    return 0


def _pairs(flag: str, given: list[str]) -> dict[str, str]:
    pairs = {}
    for name, has_value, value in (pair.partition("=") for pair in given):
        if not has_value and name not in os.environ:
            raise SkyConfigError(f"{flag} takes NAME=value, or the name of a variable that is set here.")
        pairs[name] = value if has_value else os.environ[name]
    return pairs
