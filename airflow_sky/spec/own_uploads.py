"""Keeps a job on a shared machine from starting on files that a later job has uploaded in place of its own.

SkyPilot copies a job's workdir and mounts when the job is submitted, and not when it starts. So each upload brings a
list of its files. A job is refused if one of its files has the content that another list gives for that path. Any
other content, such as what ``setup`` or an earlier job has made of the file, stands.
"""

from __future__ import annotations

import hashlib
import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from airflow_sky.remote.values import OWN_FOLDER
from airflow_sky.spec.bundle import Bundle
from airflow_sky.spec.files import WORKDIR
from airflow_sky.spec.model import Document, Spec

# A pool's job has only a workdir. A job without a local one has its list mounted, as git wants that folder to itself.
_IN_WORKDIR, _MOUNTED = ".airflow-sky-uploads", f"~/{OWN_FOLDER}/uploads"
# Two clones of one commit differ in the first, and no program depends on the others.
_NOT_COMPARED = re.compile(r"/\.git/|/(\.gitignore|(README|LICENSE|CHANGELOG)(\.md|\.rst|\.txt)?)$")
_MOVES_HEAD = re.compile(r"\bgit\b.*\b(checkout|switch|pull|reset|merge|rebase|commit|cherry-pick|am)\b")
# A list is in the format of sha256sum, with paths from the home.
_OTHERS_FILES = """\
_sky_replaced=$(
  exec 2>/dev/null; cd ~ || exit; set -- {in_workdir}/ {mounted}/
  awk 'NR == FNR {{ own[substr($0, 67)] = $1; next }}
    (path = substr($0, 67)) in own && own[path] != $1' \\
    {own} <(find "$@" -type f -exec sort -u {{}} +) |
    LC_ALL=C sha256sum -c | sed -n 's/: OK$//p' | head -n 3 | paste -sd ' '
  find "$@" -type f -ctime +30 ! -name {name} -delete || :
)
"""
_OTHER_COMMIT = "_sky_replaced=${{_sky_replaced:-$(git rev-parse -q --verify HEAD 2>/dev/null | sed -n {other})}}\n"
_REFUSAL = """\
if [ -n "$_sky_replaced" ]; then
  echo "airflow-sky: another job's upload has replaced this job's $_sky_replaced, so the program was not started. \\
Run the task again. Jobs that share a machine need the same files, or other names for them. \\
If the job's setup writes that file, leave it out of the upload."
  sleep 2; exit 1
fi
"""


def guarded(spec: Spec) -> Spec:
    """Return a pinned spec whose job first checks that its files are still its own."""
    task, bundle, checks = spec.tasks[0], spec.bundle, []
    if not task.get("run"):
        return spec
    if bundle and (files := dict(_files(task, bundle))):  # a mount lies over the workdir's file
        lines = "".join(f"{checksum}  {path}\n" for path, checksum in files.items())
        name, mapping = hashlib.sha256(lines.encode()).hexdigest()[:16], task["file_mounts_mapping"]
        if isinstance(task.get("workdir"), str):
            own, source = f"{WORKDIR}/{_IN_WORKDIR}/{name}", f"{mapping[task['workdir']]}/{_IN_WORKDIR}/{name}"
        else:
            own, source = f"{_MOUNTED}/{name}", f"{OWN_FOLDER}/{name}"
            task = task | {"file_mounts": {own: source} | task["file_mounts"]}  # before the files that it lists
            task["file_mounts_mapping"] = mapping | {source: source}
        bundle = bundle.adding(source, lines.encode())
        checks.append(_OTHERS_FILES.format(in_workdir=f"{WORKDIR}/{_IN_WORKDIR}", mounted=_MOUNTED, own=own, name=name))
    repository = spec.repositories.get(0)
    if repository and repository.commit and not _MOVES_HEAD.search(task.get("setup", "")):
        other = shlex.quote(f"/^{repository.commit.lower()}/!s/.*/commit/p")
        checks.append(_OTHER_COMMIT.format(other=other))
    if not checks:
        return spec
    return replace(spec, bundle=bundle, tasks=[task | {"run": "".join([*checks, _REFUSAL, task["run"]])}])


def _files(task: Document, bundle: Bundle) -> Iterator[tuple[str, str]]:
    """Yield the path that each uploaded file has on the node, and its checksum."""
    targets = {WORKDIR: task.get("workdir"), **task.get("file_mounts", {})}
    mapping = task.get("file_mounts_mapping", {})
    for target, source in targets.items():
        if not (isinstance(source, str) and source in mapping):
            continue
        start = target if target.startswith(("~/", "/")) else f"{WORKDIR}/{target}"
        for inner, checksum in bundle.checksums(mapping[source]).items():
            end = inner or (posixpath.basename(mapping[source]) if target.endswith("/") else "")
            path = posixpath.normpath(f"{start}/{end}").removeprefix("~/")
            if path.isprintable() and not _NOT_COMPARED.search(path):
                yield path, checksum
