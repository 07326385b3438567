"""The faults of the soak. Each runs in a thread of its own, so that several are under way at once."""

import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import psutil

_WEIGHTS = {
    **{"kill_a_worker": 4, "restart_the_triggerer": 2, "restart_the_scheduler": 1, "restart_the_api_server": 1},
    **{"restart_skypilot": 1, "drop_replies": 3, "refuse_the_token": 2, "rotate_the_token": 2},
    **{"preempt": 3, "clear": 3, "mark": 3, "unmount_the_store": 4},
}


class Chaos:
    """The seed decides the faults, their times and their choices. What they meet depends on the machine's speed."""

    def __init__(self, case, ledger, store, seed):
        self.case, self.airflow, self.ledger, self.random = case, case.airflow, ledger, random.Random(seed)
        self.store, self.tokens = store, case.require_token("token-0")
        self.done, self.errors = Counter(), []
        self.cleared, self.marked, self.killed = Counter(), set(), set()  # by run and task
        self._locks = {name: threading.Lock() for name in ("token", "skypilot", "store", *case.airflow.parts)}
        self._threads, self._deck = [], []

    def strike(self):
        """Start the next fault, and return the seconds until the one after it."""
        if not self._deck:
            self._deck = self.random.sample(list(_WEIGHTS), counts=_WEIGHTS.values(), k=sum(_WEIGHTS.values()))
        name, dice = self._deck.pop(), random.Random(self.random.random())

        def run():
            try:
                self.done[name] += getattr(self, name)(dice) is not False
            except Exception as error:
                self.errors.append((name, error))

        self._threads.append(threading.Thread(target=run))
        self._threads[-1].start()
        return self.random.uniform(3, 20)

    def calm_down(self):
        for thread in self._threads:
            thread.join()

    def kill_a_worker(self, dice):
        if not (tasks := [task for task in self._tasks("running") if task[2]]):
            return False
        run, task, pid = dice.choice(tasks)
        self.killed.add((run, task))
        with suppress(psutil.NoSuchProcess):
            if (worker := psutil.Process(pid)) in self.airflow.family("scheduler"):
                worker.kill() if dice.random() < 0.5 else worker.parent().terminate()
        return True

    def restart_the_triggerer(self, dice):
        self._restart("triggerer", dice.choice([signal.SIGKILL, signal.SIGTERM]))

    def restart_the_scheduler(self, dice):
        self._restart("scheduler", signal.SIGKILL)

    def restart_the_api_server(self, dice):
        self._restart("api", signal.SIGKILL)

    def restart_skypilot(self, dice):
        with self._locks["skypilot"]:
            self.case.sandbox.stop_server(kill=dice.random() < 0.5)
            self.case.sandbox.up()

    def drop_replies(self, dice):
        for route in ("/jobs/launch", "/api/get", "/jobs/cancel"):
            self.case.proxy.on(route, lambda exchange: (exchange.deliver(), exchange.hang_up()), times=1)

    def refuse_the_token(self, dice):
        with self._locks["token"]:
            token = self.tokens.pop()
            time.sleep(dice.uniform(5, 30))
            self.tokens.append(token)

    def rotate_the_token(self, dice):
        with self._locks["token"]:
            self.tokens[:] = [token := f"token-{dice.getrandbits(32)}"]
            time.sleep(dice.uniform(0, 15))
            with self._locks["api"]:
                self.case.set_token(token)

    def unmount_the_store(self, dice):
        with self._locks["store"], self.store.unmounted():
            time.sleep(dice.uniform(1, 15))

    def preempt(self, dice):
        with self._locks["skypilot"]:
            ids = tuple(f"-{attempt.job_id}" for attempt in self.ledger.running())
            if not (clusters := sorted(name for name in self.case.sandbox.status().clusters if name.endswith(ids))):
                return False
            self.case.sandbox.preempt(dice.choice(clusters))
            return True

    def clear(self, dice):
        with self._locks["api"]:
            if not (running := [it for it in self.ledger.running() if it.task not in self.marked]):
                return False
            attempt = dice.choice(running)
            self.ledger.hold(attempt.job_id)
            self.cleared[attempt.task] += 1
            self.airflow.clear(self.case.name, attempt.task[0], [attempt.task[1]])
            return True

    def mark(self, dice):
        with self._locks["api"]:
            if not (tasks := self._tasks("running", "deferred", "up_for_retry")):
                return False
            run, task, _ = dice.choice(tasks)
            self.ledger.hold(f"{run}.{task}")
            self.marked.add((run, task))
            self.airflow.mark(self.case.name, run, task, dice.choice(["failed", "success"]))
            return True

    def _restart(self, part, how):
        """The scheduler takes its workers with it. Without the API server, they do not last long, and none starts."""

        def restart():
            self.airflow.stop(part, how)
            self.airflow.start(part)
            if part == "api":
                self.airflow.wait_for_api()

        with self._locks[part], ThreadPoolExecutor(1) as pool:
            self._note_workers(part)
            restarting = pool.submit(restart)
            while not wait([restarting], timeout=1).done:
                self._note_workers(part)
            self._note_workers(part)
            restarting.result()

    def _note_workers(self, part):
        if part != "triggerer":
            self.killed.update((run, task) for run, task, _ in self._tasks("queued", "running"))

    def _tasks(self, *states):
        statement = "SELECT run_id, task_id, pid FROM task_instance WHERE dag_id = %s AND state IN %s ORDER BY 1, 2"
        return self.airflow.sql(statement, self.case.name, states)
