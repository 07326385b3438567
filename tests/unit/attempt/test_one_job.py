"""One task, one job: the real launch, cancel and reaper logic, through random schedules of faults."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import random
from datetime import timedelta
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from airflow_sky.compat import ENDED_STATES
from airflow_sky.errors import SkyJobFailedError
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.watch.loop import WatchOptions
from tests.support import virtual_time
from tests.support.model.airflow import AIRFLOW_ID, Airflow
from tests.support.model.server import Send, Server

PAUSES = st.sampled_from([0.3, 1, 2.5, 6, 20, 70])
FAULTS = st.tuples(
    st.sampled_from(["reply lost", "never arrives", "delayed", "queued", "rerun"]), st.sampled_from([1, 5, 40])
) | st.just(("queued", 1500))
OUTAGES = st.sampled_from([30, 400, 2500])  # all within outage_timeout
OWNER = Owner("ours", "dag", "run", "task", -1, 0.0, 0, 1, airflow_id=AIRFLOW_ID)


class World(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop, self.wrongs, self.sends = virtual_time.VirtualLoop(), [], []
        self.outage_ends = -60.0
        self.server = Server(self.loop, self.judge_cancel)
        self.airflow = Airflow(self.server, self.judge_send, self.judge_end)
        staging, detached = dataclasses.replace(OWNER, airflow_id="tw1n1d"), dataclasses.replace(OWNER, task_id="t2")
        for owner, name in (
            (staging, staging.job_name()),
            (None, OWNER.job_name()),
            (dataclasses.replace(detached, waited=False), detached.job_name()),
        ):
            self.server.add(Send(owner, name, None), status="RUNNING", handed_over=True)
        self.patches = contextlib.ExitStack()
        for name, value in self.airflow.patches().items():
            self.patches.enter_context(mock.patch(name, value))

    @initialize(
        deferrable=st.booleans(),
        retries=st.integers(0, 3),
        faults=st.lists(FAULTS, max_size=4),
        hand_over_time=st.sampled_from([None, 3, 90]),
        execution_timeout=st.sampled_from([None, None, timedelta(seconds=25), timedelta(seconds=200)]),
        pause=PAUSES,
    )
    def start(self, deferrable, retries, faults, hand_over_time, execution_timeout, pause):
        self.airflow.execution_timeout = execution_timeout
        self.airflow.deferrable, self.airflow.retries, self.airflow.max_tries = deferrable, retries, retries
        self.server.faults, self.server.hand_over_time = faults, hand_over_time
        self.wait(pause)

    @rule(pause=PAUSES)
    def wait(self, pause):
        self.airflow.schedule()
        self.loop.run_until_complete(asyncio.sleep(pause))
        crashes = [error for error in self.airflow.crashes if error]
        if crashes:
            raise crashes[0]
        assert not self.wrongs, self.wrongs[0]

    @precondition(lambda self: self.airflow.worker or self.airflow.trigger)
    @rule(warned=st.booleans(), pause=PAUSES)
    def a_process_dies(self, warned, pause):
        self.airflow.lose_triggerer(warned)
        (self.airflow.terminate_worker if warned else self.airflow.kill_worker)()
        self.wait(pause)

    @precondition(lambda self: self.airflow.trigger or (self.airflow.worker and self.airflow.state == "running"))
    @rule(rerun_first=st.booleans(), pause=PAUSES)
    def airflow_loses_track(self, rerun_first, pause):
        self.airflow.crash_trigger() if self.airflow.trigger else self.airflow.lose_scheduler(rerun_first)
        self.wait(pause)

    @precondition(lambda self: self.loop.time() > self.outage_ends + 60)
    @rule(of=st.sampled_from(["skypilot", "rights", "airflow"]), seconds=OUTAGES, pause=PAUSES | st.just(700))
    def an_outage_begins(self, of, seconds, pause):
        self.outage_ends = self.loop.time() + seconds
        owner = self.airflow if of == "airflow" else self.server
        setattr(owner, "denied_until" if of == "rights" else "down_until", self.outage_ends)
        self.wait(pause)

    @precondition(lambda self: self.running())
    @rule(seconds=st.sampled_from([10, 300]), pause=PAUSES)
    def a_job_is_preempted(self, seconds, pause):
        self.server.preempt(self.running()[-1], seconds)
        self.wait(pause)

    @precondition(lambda self: self.running())
    @rule(pause=PAUSES)
    def a_person_cancels_in_skypilot(self, pause):
        self.server.cancel(self.running()[-1], by_us=False)
        self.wait(pause)

    @precondition(lambda self: self.server.hand_over_time)
    @rule(pause=PAUSES)
    def the_next_launch_leaves_extra_rows(self, pause):
        self.server.faults.insert(0, ("rerun", 1))
        self.wait(pause)

    @rule(pause=PAUSES)
    def skypilot_restarts(self, pause):
        self.server.restart()
        self.wait(pause)

    @precondition(lambda self: self.running())
    @rule(
        status=st.sampled_from(["SUCCEEDED", "SUCCEEDED", "FAILED", "FAILED_CONTROLLER"]),
        newest=st.booleans(),
        pause=PAUSES,
    )
    def a_job_ends(self, status, newest, pause):
        self.server.end(self.running()[-newest], status)
        self.wait(pause)

    @rule(
        act=st.sampled_from(["failed", "success", "clear", "clear unnoticed"]), fault=st.none() | FAULTS, pause=PAUSES
    )
    def a_person_acts(self, act, fault, pause):
        self.server.faults += [fault] if fault else []
        self.airflow.clear(act == "clear") if act.startswith("clear") else self.airflow.mark(act)
        self.wait(pause)

    @rule(pause=PAUSES)
    def the_reaper_runs(self, pause):
        self.airflow.reap()
        self.wait(pause)

    def teardown(self):
        with self.patches:
            try:
                if not self.wrongs and not any(self.airflow.crashes):
                    self.judge_the_rest()
            finally:
                virtual_time.shut_down(self.loop)

    def running(self):
        return [job for job in self.server.jobs if job.send.execution and job.status == "RUNNING"]

    def expect(self, condition, wrong):
        if not condition:
            self.wrongs.append(wrong)

    # The invariants

    def judge_cancel(self, job):
        airflow, execution = self.airflow, job.send.execution
        self.expect(execution, "a foreign job was cancelled")
        unwanted = execution in airflow.given_up or execution != airflow.execution or airflow.state in ENDED_STATES
        if job.live and job.coming and not unwanted and not job.doomed:
            rivals = [it for it in self.server.jobs if it is not job and it.send.execution == execution]
            twin = job.send.late or any(it.send.late and it.coming for it in rivals)
            self.expect(twin, "a healthy job was cancelled")

    def judge_send(self, send):
        """No job of this task is live or on its way when another is sent, unless it could not have been seen."""
        self.expect(send.owner.try_number not in self.airflow.attached, "a try that had its job launched another")
        if send.execution == self.airflow.execution and self.airflow.state == "running":
            visible = [it for it in self.server.requests if not it.late]
            visible += [
                job for job in self.server.jobs if job.send.execution and job.coming and job.live and not job.send.late
            ]
            self.expect(not visible, "a second job was launched beside one that could be seen")
            own = [job for job in self.server.jobs if job.send.execution == send.execution]
            if not any(job.send.late for job in own) and send.execution not in self.airflow.given_up:
                self.expect(all(job.status != "SUCCEEDED" for job in own), "a job that had succeeded ran again")

    def judge_end(self, result):
        if isinstance(result, dict):
            job = self.server.jobs[result["job_id"] - 1]
            self.expect(job.status == "SUCCEEDED", "the task succeeded, and its job did not")
        elif isinstance(result, SkyJobFailedError):
            job = self.server.jobs[int(str(result).split()[1]) - 1]
            self.expect(job.status != "SUCCEEDED", "the task failed, and its job did not")
        else:
            return
        self.expect(job.send.execution == self.airflow.execution, "the result is another execution's")
        seen = [it for it in self.running() if it.created_at < job.ended_at]
        self.expect(not seen, "a surplus job was seen and left running")

    def judge_the_rest(self):
        self.server.faults = []
        self.wait(max(0, self.outage_ends - self.loop.time()))
        for _ in range(100):
            if self.airflow.state in ENDED_STATES:
                break
            self.wait(45)
            for job in self.running() if self.airflow.state not in ENDED_STATES else ():
                self.server.end(job, "SUCCEEDED")
        assert self.airflow.state in ENDED_STATES, "the task never ends"
        self.wait(1600 if self.server.requests else 45)
        self.the_reaper_runs(30)
        assert [job.job_id for job in self.server.jobs if job.live] == [1, 2, 3], "a job was left live"


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.full, pytest.mark.timeout(1800)])


def explore(schedules, start=20261225):
    options = settings(
        max_examples=schedules,
        stateful_step_count=14,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(seed(start)(lambda: World()), settings=options)


def test_the_invariants_hold():
    explore(400)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_invariants_hold_in_schedules_that_are_new_each_time():
    start = int(os.environ.get("SEED") or random.randrange(2**32))
    print(f"Repeat this with SEED={start}.")
    explore(10000, start)


def test_a_job_that_succeeds_while_a_retry_waits_for_its_cancel_is_not_run_again():
    world = World()
    world.start(deferrable=False, retries=1, faults=[], hand_over_time=None, execution_timeout=None, pause=6)
    world.a_person_cancels_in_skypilot(pause=0.3)
    world.a_process_dies(warned=False, pause=0.3)
    world.wait(pause=6)
    world.a_job_ends(status="SUCCEEDED", newest=True, pause=20)
    world.teardown()
    assert (world.wrongs, world.airflow.state, len(world.server.sends)) == ([], "success", 1)


async def _nothing(*arguments, **options):
    return False


async def _always(*arguments):
    return True


@pytest.mark.parametrize(
    ("part", "broken", "wrong"),
    [
        ("tests.support.model.server.ModelBackend.await_launches", _nothing, "a second job|a healthy job"),
        slow("airflow_sky.jobs.launch.launcher.Launcher.cancel_surplus", _nothing, "surplus"),
        ("tests.support.model.server.ModelBackend.is_stranded", _always, "a healthy job"),
        slow(
            "airflow_sky.jobs.launch.submissions.Submission.jobs",
            property(lambda send: send.rows),
            "a healthy job|ran again",
        ),
        ("airflow_sky.jobs.owner.Owner.generation", (0, 0), "another execution's"),
        slow("airflow_sky.triggers._base.reason_for_a_trigger", lambda *_: "told to", "a healthy job"),
        ("airflow_sky.airflow_api.cancel_policy._RESET_STATES", (), "a healthy job"),
        slow(
            "airflow_sky.attempt.session.Session._is_the_last_try", lambda it: not it._owner.may_retry, "a healthy job"
        ),
        slow(
            "airflow_sky.jobs.watch.loop.WatchOptions",
            functools.partial(WatchOptions, owns_the_job=False),
            "a healthy job",
        ),
        ("airflow_sky.reaper.reap.cancel_and_confirm", _nothing, "left live"),
    ],
)
def test_broken_logic_is_caught(part, broken, wrong):
    with mock.patch(part, broken), pytest.raises(AssertionError, match=wrong):
        explore(2000)
