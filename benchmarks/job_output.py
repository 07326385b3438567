"""What a job's output costs a real triggerer and worker, beside a quiet job, and beside only fetching the log."""

import sys
import time

from _common import sandbox, scheduler, scratch, sized

# Another DAG's trigger, which sets a timer again and again, and fires with the latest that one has been.
TIMER = """
import asyncio, os, time
from airflow.sdk import BaseOperator
from airflow.triggers.base import BaseTrigger, TriggerEvent

class Timers(BaseTrigger):
    def __init__(self, until):
        super().__init__()
        self.until = until

    def serialize(self):
        return "timers.Timers", {"until": self.until}

    async def run(self):
        latest = 0
        while not os.path.exists(self.until):
            due = time.monotonic() + 0.1
            await asyncio.sleep(0.1)
            latest = max(latest, time.monotonic() - due)
        yield TriggerEvent(latest)

class Timed(BaseOperator):
    def __init__(self, until, **kwargs):
        super().__init__(**kwargs)
        self.until = until

    def execute(self, context, event=None):
        return self.defer(trigger=Timers(self.until), method_name="execute") if event is None else event
"""
LINES = """python3 -c 'for i in range({count}): print(f"{{i:09}} " + "x" * {width})'"""
BAR = """python3 -c 'import time
for i in range(50000): print(f"\\r{i}", end="", flush=True); time.sleep(0.0002)'; echo"""
JOBS = {
    "quiet": "echo hello; sleep 30",
    "chatty": "\n".join(
        [
            BAR,
            """python3 -c 'print("A" * 20_000_000)'""",
            LINES.format(count=sized(1_000_000, 10), width=89),
            "sleep 20",
        ]
    ),
    "long": LINES.format(count=sized(500_000, 10), width=69),
}


def measure(airflow, box, root, name):
    from tests.support.case import Case

    (root / name).mkdir()
    with Case(name, airflow, box, root / name) as case, Case(f"{name}_timer", airflow, box, root / name) as timer:
        timer.start_dag(f"from timers import Timed\nTimed(task_id='job', until='{case.folder}/released')")
        timer.wait_for_state("deferred")
        blocked = blocks(airflow)
        case.start(spec={"run": JOBS[name]}, deferrable=True, poll_interval=15)
        assert case.wait_for_end() == "success"
        case.release()
        timer.wait_for_end()
        [job] = case.jobs()
        began = time.monotonic()
        size = fetch(case, job["job_id"])
        fetching, output = time.monotonic() - began, case.output()
        print(
            f"{name}: the latest timer was {timer.xcom():.2f} s late, and Airflow reported {blocks(airflow) - blocked} "
            f"blocked loops. The task ended {case.column('end_date').timestamp() - job['end_at']:.0f} s after its job, "
            f"with {len(output):,} lines. Fetching the log's {size / 1e6:.0f} MB alone takes {fetching:.0f} s.",
            *(line for line in case.log().splitlines() if "triggerer" in line or "max_log_mb" in line),
            sep="\n    ",
            flush=True,
        )


def blocks(airflow):
    return (airflow.home / "triggerer.log").read_text().count("async thread was blocked")


def fetch(case, job_id):
    import httpx

    with httpx.stream(
        "POST", f"{case.sky_url}/jobs/logs", json={"job_id": job_id, "follow": False}, timeout=300
    ) as log:
        return sum(map(len, log.iter_bytes()))


def main():
    with scratch() as root, sandbox(root) as box, scheduler(root, box, timers=TIMER) as airflow:
        for name in sys.argv[1:] or sized(JOBS, ["long"]):
            measure(airflow, box, root, name)


if __name__ == "__main__":
    main()
