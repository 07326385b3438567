"""What the soak's jobs say of themselves, in files of their own, past SkyPilot and Airflow."""

import time
from dataclasses import dataclass

from tests.soak.outputs import MAKE

LINES = 60


@dataclass
class Attempt:
    """One start of a job's command."""

    name: str
    task: tuple[str, str]  # its run's id and its own
    job_id: int
    code: int | None
    touched_at: float

    @property
    def lines(self):
        return {f"{self.name}:{number}" for number in range(1, LINES + 1)}


class Ledger:
    def __init__(self, folder):
        self.folder, self.holds = folder / "ledger", folder / "holds"
        self.folder.mkdir()
        self.holds.mkdir()

    def script(self, code):
        """A command that prints numbered lines. One that is held never ends, so only a cancel keeps it from leaking."""
        return f"""
            entry=$(mktemp -p {self.folder}); name=$(basename $entry)
            echo $AIRFLOW_CTX_DAG_RUN_ID $AIRFLOW_CTX_TASK_ID $SKYPILOT_MANAGED_JOB_ID > $entry
            for n in $(seq {LINES}); do echo $name:$n; touch $entry; sleep 0.5; done
            for _ in $(seq 1800); do
                [ -e {self.holds}/$SKYPILOT_MANAGED_JOB_ID -o -e {self.holds}/$AIRFLOW_CTX_DAG_RUN_ID.$AIRFLOW_CTX_TASK_ID ] || break
                touch $entry; sleep 1
            done
            {MAKE}
            echo "::sky-result::\\"$name\\""; echo {code} >> $entry; (exit {code})
        """  # noqa: E501

    def hold(self, name):
        (self.holds / str(name)).touch()

    def attempts(self):
        found = []
        for path in sorted(self.folder.iterdir()):
            if words := path.read_text().split():
                code = int(words[3]) if words[3:] else None
                found.append(Attempt(path.name, (words[0], words[1]), int(words[2]), code, path.stat().st_mtime))
        return found

    def running(self):
        return [it for it in self.attempts() if it.code is None and it.touched_at > time.time() - 5]
