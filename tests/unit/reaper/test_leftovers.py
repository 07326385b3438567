"""What the scheduler makes of Airflow's database: its id, and when and where the reaper has to run."""

import json
import shutil
import time
import uuid
from dataclasses import replace
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest
from airflow import settings
from airflow.jobs.job import Job
from airflow.models import DagRun, TaskInstance, Variable, import_all_models
from airflow.models.tasklog import LogTemplate
from airflow.models.xcom import XComModel
from sqlalchemy import create_engine, delete, insert, update
from sqlalchemy.orm import scoped_session, sessionmaker

from airflow_sky.airflow_api import identity
from airflow_sky.airflow_api.record import JOB, Ending, TaskRecord
from airflow_sky.compat import database
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.owner import Owner
from airflow_sky.reaper import leftovers
from airflow_sky.reaper.leftovers import Leftovers, Sweep
from airflow_sky.serving import claims
from airflow_sky.serving.claims import USING, Use, Uses

TASK = {"dag_id": "dag", "run_id": "run", "task_id": "task", "map_index": -1}
TARGET = {"conn_id": "sky", "conn_type": "skypilot"}
LAUNCHING = TaskRecord(JOB, BackendRef("sky", cluster="warm"), Owner("", *TASK.values(), 0.0, 0, 1))
WATCHING = replace(LAUNCHING, handle=JobHandle([1], "job", 0.0))
ENDED = replace(WATCHING, ending=Ending())
OF_THE_TASK = Sweep(TARGET, None, [tuple(TASK.values())], ["warm"])


class World:
    """Airflow's own tables in SQLite, a clock, and a reaper that only says what it was asked."""

    def __init__(self, path, patch):
        self.patch, self.now, self.is_clean, self.swept = patch, time.time(), True, []
        self.open(path)
        tables = [it.__table__ for it in (Job, DagRun, TaskInstance, Variable, LogTemplate, XComModel)]
        import_all_models()
        Job.metadata.create_all(self.engine, tables)
        self.sql(insert(LogTemplate).values(filename="", elasticsearch_id=""))
        patch.setattr(leftovers, "time", SimpleNamespace(time=lambda: self.now))
        patch.setattr(
            leftovers, "run_sweeps", lambda sweeps: self.swept.extend(sweeps) or [self.is_clean] * len(sweeps)
        )
        self.schedulers = {}
        self.start_scheduler(1)

    def open(self, path):
        self.path, self.engine = path, create_engine(f"sqlite:///{path}")
        self.patch.setattr(settings, "Session", scoped_session(sessionmaker(self.engine)))

    def sql(self, *statements):
        with self.engine.begin() as connection:
            for statement in statements:
                connection.execute(statement)

    @property
    def date(self):
        return datetime.fromtimestamp(self.now, timezone.utc)

    def start_scheduler(self, number):
        alive = datetime(2999, 1, 1, tzinfo=timezone.utc)
        self.sql(insert(Job).values(id=number, job_type="SchedulerJob", state="running", latest_heartbeat=alive))
        self.schedulers[number] = Leftovers()

    def task(self, state, record=None):
        row = {"id": uuid.uuid4(), "state": state, "updated_at": self.date, "pool": "", "pool_slots": 1}
        self.sql(delete(TaskInstance), insert(TaskInstance).values(**TASK, **row))
        if record:
            row = {"dag_run_id": 1, "key": "_sky_job", "value": record.encode(), "timestamp": self.date}
            self.sql(delete(XComModel), insert(XComModel).values(**TASK, **row))

    def run(self, state):
        row = {"dag_id": "dag", "run_id": "run", "state": state, "run_type": "manual", "log_template_id": 1}
        self.sql(delete(DagRun), insert(DagRun.__table__).values(**row, run_after=self.date))

    def wait(self, minutes):
        """Return the sweeps of the next minutes."""
        self.swept.clear()
        for _ in range(round(2 * minutes)):
            self.now += 30
            for number, scheduler in self.schedulers.items():
                scheduler.check(number)
        return list(self.swept)


@pytest.fixture
def world(tmp_path, monkeypatch):
    return World(tmp_path / "airflow.db", monkeypatch)


def test_a_task_that_sees_its_job_end_costs_no_sweep(world):
    for state, record in (("running", LAUNCHING), ("deferred", WATCHING), ("up_for_retry", None), ("success", ENDED)):
        world.task(state, record)
        assert world.wait(3) == []


@pytest.mark.parametrize("record", [WATCHING, replace(ENDED, unsettled=True)])
def test_a_task_that_may_have_left_something_is_swept_once_by_one_scheduler(world, record):
    world.start_scheduler(2)
    world.task("failed", record)
    assert (world.wait(0.5), world.wait(0.5), world.wait(10)) == ([], [OF_THE_TASK], [])


def test_another_scheduler_takes_over(world):
    world.start_scheduler(2)
    del world.schedulers[2]
    world.task("failed", WATCHING)
    assert world.wait(2) == []
    world.sql(update(Job).filter_by(id=2).values(latest_heartbeat=datetime(2000, 1, 1, tzinfo=timezone.utc)))
    assert world.wait(2) == [OF_THE_TASK]


def test_a_new_scheduler_sweeps_what_has_ended_while_none_ran(world):
    world.task("running", WATCHING)
    world.now += 30 * 86_400
    world.task("failed")
    world.now += 3600
    world.start_scheduler(2)
    del world.schedulers[1]
    assert world.wait(2) == [OF_THE_TASK]


@pytest.mark.parametrize("gone", [[XComModel], [XComModel, TaskInstance]], ids=["by a last try", "with the run"])
def test_a_task_whose_record_has_been_deleted(world, gone):
    world.task("up_for_retry", WATCHING)
    world.wait(1)
    world.task("failed")
    world.sql(*map(delete, gone))
    assert world.wait(5) == [OF_THE_TASK]


def test_a_task_that_is_cleared_in_time_is_not_swept(world):
    world.task("failed", WATCHING)
    world.wait(0.5)
    world.task(None)
    assert world.wait(3) == []


def test_a_launch_with_no_answer_is_looked_for_for_a_quarter_of_an_hour(world):
    world.task("failed", LAUNCHING)
    assert [len(world.wait(minutes)) for minutes in (5, 15, 10)] == [4, 3, 0]


def test_a_sweep_is_repeated_through_an_outage(world):
    world.is_clean = False
    world.task("failed", WATCHING)
    assert (len(world.wait(10)), len(world.wait(10))) == (5, 2)
    world.is_clean = True
    assert world.wait(11) == [OF_THE_TASK]


def test_a_connection_is_swept_whole_each_hour_while_it_is_in_use(world):
    world.task("success", ENDED)
    for sweeps in ([Sweep(TARGET)], []):
        world.now += 3600
        assert world.wait(1) == sweeps


def test_a_pool_is_swept_when_its_run_is_over_and_other_teams_learn_of_the_claim(world):
    use = Use("http://sky", *TASK.values(), USING, temporary=True, target=BackendRef("sky").encode())
    key = claims.key_of("gpus", "a")
    world.sql(insert(Variable.__table__).values(key=key, val=json.dumps(Uses([use]).encode()), team_name="a"))
    for state, needed, swept in (
        ("running", [["http://sky", key]], []),
        ("failed", [], [Sweep(TARGET, "a", pools=[key])]),
    ):
        world.run(state)
        claims.publish_needs()
        assert (json.loads(database.variables_from(claims.NEEDED_KEY)[claims.NEEDED_KEY].value), world.wait(3)) == (
            needed,
            swept,
        )


def test_the_id_stays_whatever_becomes_of_its_variable(world):
    first = identity.of_database(publish=True)
    for damage in (delete(Variable), update(Variable.__table__).values(val="{", is_encrypted=False)):
        world.sql(damage)
        assert identity.of_database(publish=True) == first


def test_another_database_at_the_same_address_has_another_id(world):
    first = identity.of_database()
    world.sql(update(LogTemplate).values(created_at=datetime(2000, 1, 1, tzinfo=timezone.utc)))
    assert identity.of_database().id != first.id


def test_a_copy_has_the_originals_jobs_only_where_a_person_has_said_that_it_has_moved(world):
    def copy(name):
        world.open(shutil.copy(world.path, world.path.with_name(name)))
        return identity.of_database(publish=True)

    first, second = identity.of_database(publish=True), copy("second")
    assert (second.has(first.id), second.has(None), list(second.former)) == (False, False, [first.id])
    database.set_variable(f"airflow_sky_id_{second.id}_was", first.id, "")
    assert all(map(identity.of_database(publish=True).has, (first.id, second.id, None)))
    third = copy("third")
    assert not any(map(third.has, (first.id, second.id, None)))
    database.set_variable(f"airflow_sky_id_{third.id}_was", second.id, "")
    assert all(map(identity.of_database().has, (first.id, second.id, None)))
