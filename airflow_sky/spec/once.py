"""Keeps a managed job's command from running twice at once on a machine, and marks the end of its output.

An overloaded controller submits a job to its cluster again, and goes by one of the copies: its log, its exit code, and
what a cancel stops. A copy cannot tell whether it is that one. So the first runs the command, and each other one shows
the same log, ends with the same code, and passes a cancel on. This is plain shell, since every job has it.

The mark comes after all that the command and its children have written, and on a line of its own.
"""

from __future__ import annotations

import re

from airflow_sky.remote.values import OWN_FOLDER
from airflow_sky.spec.shell import here_document

END_MARK = re.compile(
    r"airflow-sky: end of output \(launch (?P<launch>\w+), job (?P<job>[\d-]+), "
    r"rank (?P<rank>\d{1,9}) of (?P<nodes>\d{1,9})\)"
)

# The log is also the lock, and its first line is the process group. A copy that finds `stopped` is a recovery, and so
# may be one that comes after a failure, or after a success on only some nodes. Where flock fails, the command runs.
# SkyPilot's own shell is interactive, so it outlives a SIGTERM, on which `trap 'kill 0' EXIT` relies. At a cancel,
# Ray closes the job's output a second before that signal comes, and a copy must still be there to pass it on.
_SCRIPT = """\
IFS= read -r -d '' _sky_run {run}
(
  _sky=~/{folder}/starts/{launch}.${{SKYPILOT_TASK_ID##*_}}.${{SKYPILOT_NODE_RANK-}}.$HOSTNAME
  {{
    mkdir -p -m 700 "${{_sky%/*}}"; find "${{_sky%/*}}" -type f -mtime +1 -delete
    exec 9>> "$_sky.log"; if [ -e "$_sky.stopped" ]; then flock 9; else flock -n 9; fi
  }} 2>/dev/null
  _sky_busy=$?
  if [ $_sky_busy = 1 ] || {{ [ "${{SKYPILOT_NUM_NODES-}}" = 1 ] && grep -qsx 0 "$_sky.code"; }}; then
    echo "airflow-sky: SkyPilot has started this job again on the same machine. It runs once, and this is its log."
    if [ $_sky_busy = 1 ]; then
      trap 'read -r _sky < "$_sky.log"; kill -TERM -- "-$_sky"; sleep 3; kill -KILL -- "-$_sky"; exit 1' TERM
      trap '' PIPE
      flock -s 9 &
      tail -n +2 -f --pid=$! "$_sky.log" 9>&- & wait
    else
      tail -n +2 "$_sky.log"
    fi
    exec 9>&-; _sky_code=$(cat "$_sky.code" 2>/dev/null)
    [ -n "$_sky_code" ] || echo "airflow-sky: the job was stopped, or could not record its exit code."
    sleep 2; exit "${{_sky_code:-1}}"
  fi
  {{ rm -f "$_sky.code" "$_sky.stopped"; cut -d' ' -f5 /proc/self/stat > "$_sky.log"; }} 2>/dev/null
  trap : TERM
  ( exec 9>&-; trap : TERM; eval "$_sky_run" ) 2>&1 | {{
    trap ': > "$_sky.stopped"' TERM
    ( trap '' HUP TERM; exec tee -a "$_sky.log" 2>/dev/null ) <&0 &
    while wait $!; _sky_code=$?; [ $_sky_code -gt 128 ] && kill -0 $! 2>/dev/null; do :; done
    [ $_sky_code = 0 ] && [ ! -e "$_sky.stopped" ]
  }}
  set -- "${{PIPESTATUS[@]}}"
  [ "$2" != 0 ] || {{
    touch "$_sky.log"; echo "$1" > "$_sky.code"
    _sky_end="launch {launch}, job ${{SKYPILOT_TASK_ID##*_}}, rank ${{SKYPILOT_NODE_RANK-}} of ${{SKYPILOT_NUM_NODES-}}"
    {{
      [ -s "$_sky.log" ] && [ -z "$(tail -c1 "$_sky.log" | tr '\\0' .)" ] || echo
      echo "airflow-sky: end of output ($_sky_end)"
    }} | tee -a "$_sky.log"
  }} 2>/dev/null
  exit "$1"
)
"""


def once(run: str, launch: str) -> str:
    """Return a task's script, with the guard around it. ``launch`` is a word that no other launch has."""
    return _SCRIPT.format(run=here_document(run, then=" || :"), folder=OWN_FOLDER, launch=launch)
