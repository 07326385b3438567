"""The pages with no servers: Airflow's own tables in memory, and a SkyPilot whose answers a test sets."""

import contextlib
import threading
import time
import uuid
from dataclasses import replace
from types import SimpleNamespace

from airflow.models.dagrun import DagRun
from airflow.models.log import Log
from airflow.models.renderedtifields import RenderedTaskInstanceFields as Rendered
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from sqlalchemy import StaticPool, create_engine
from sqlalchemy.orm import sessionmaker
from sqlalchemy.schema import CreateTable

from airflow_sky.airflow_api import settings
from airflow_sky.client.masking import Masker
from airflow_sky.compat import TaskKey
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.errors import SkyUnavailableError
from airflow_sky.jobs.backends.base import Diagnosis
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.ui import app, cache, database, overview, records, sky
from tests.support.waiting import wait_for
from tests.support.web import text_of

TASK = TaskKey("dag", "run", "train", -1)


class Viewer:
    def __init__(self, logs=True):
        self.sees_logs = lambda dag_id: logs
        self.sees_tasks = self.sees_xcoms = self.edits = lambda dag_id: True


class _Answering(SimpleNamespace):
    def __getattr__(self, name):
        raise SkyUnavailableError(f"There is no {name} here.")


class Pages:
    """``jobs`` and ``served`` are what SkyPilot says, or the error that it raises."""

    def __init__(self, monkeypatch):
        engine = create_engine("sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False})
        with engine.begin() as connection:
            for model in (TaskInstance, Rendered, XComModel, Log, DagRun):
                connection.execute(CreateTable(model.__table__, include_foreign_key_constraints=[]))
        self._sessions, self._lock, self._monkeypatch = sessionmaker(engine), threading.Lock(), monkeypatch
        for module in (database.__name__, records.__name__, "airflow_sky.compat.database", "airflow.utils.session"):
            monkeypatch.setattr(f"{module}.create_session", self._session)
        monkeypatch.setattr(database, "_connection", lambda name: database._Connection(is_skylet=name == "skylet"))
        monkeypatch.setattr(sky, "_open", self._open)
        monkeypatch.setattr(sky, "ManagedBackend", lambda client: client)
        monkeypatch.setattr(settings, "deployment", lambda: "tests")
        self.jobs, self.served, self.log, self.asked, self.now = [], {}, "", [], 0.0
        self.restart()

    def restart(self):
        """Become an API server that has read nothing yet."""
        self._monkeypatch.setattr(sky, "cache", cache.Cache(lambda: self.now))
        self._monkeypatch.setattr(overview, "_records", records.Records())
        sky._tables.clear()

    def add_task(self, key=TASK, operator="SkyJobOperator", state="running", try_number=1, **rendered):
        row = {"id": uuid.uuid4(), "pool": "", "operator": operator, "state": state, "try_number": try_number}
        self._put(TaskInstance, **key._asdict(), **row)
        if try_number:
            self._put(Rendered, **key._asdict(), rendered_fields={"sky_conn_id": "sky", **rendered})

    def record(self, record, *seen, key=TASK):
        for name, value in {"_sky_job": record.encode(), "_sky_seen": [it.encode() for it in seen]}.items():
            self._put(XComModel, **key._asdict(), key=name, value=value, dag_run_id=hash(key.run_id))

    def tab(self, key=TASK, job="", viewer=None):
        path = key.dag_id, key.task_id, str(key.map_index), key.run_id
        return self._settled(lambda: app.task_tab(viewer or Viewer(), *path, job))

    def run(self, sort=""):
        return self._settled(lambda: app.dag_run_tab(Viewer(), TASK.dag_id, TASK.run_id, sort))

    def list(self, **query):
        at_once = SimpleNamespace(add_task=lambda task, *arguments: task(*arguments))
        return self._settled(lambda: app.jobs_page(SimpleNamespace(query_params=query), Viewer(), at_once))

    def _settled(self, draw):
        """The text of a page after all that it reads has been read again. Its markup is left in ``html``."""
        self.now += 400

        def is_done():
            self.html = draw().body.decode()
            wait_for(lambda: not any(it.reading.pending for it in sky.cache._entries.values()), "reads", 30, 0.002)
            return 'data-pending="false"' in self.html

        wait_for(is_done, "the page", 30, 0)
        return text_of(self.html)

    @contextlib.contextmanager
    def _session(self):
        with self._lock, self._sessions.begin() as session:
            yield session

    def _put(self, model, **values):
        with self._session() as session:
            session.execute(model.__table__.insert().prefix_with("OR REPLACE").values(**values))

    @contextlib.asynccontextmanager
    async def _open(self, ref):
        async def answer(what, name):
            self.asked.append((name, ref.cluster))
            if isinstance(what, Exception):
                raise what
            return what

        async def secrets(*_):
            return ["stored-secret"]

        async def log(*_):
            yield await answer(self.log, "log")

        client = _Answering(mask=Masker(), serve_secrets=secrets, replica_logs=log)
        client.serve_status = lambda *_: answer(self.served, "served")
        jobs = self.jobs if isinstance(self.jobs, Exception) else [it for it in self.jobs if not it.workspace]
        managed = self.jobs if isinstance(self.jobs, Exception) else [it for it in self.jobs if it.workspace]
        client.peek = lambda *_, **__: answer(managed, "jobs")
        table = _Answering(workspace=None, url=lambda job_id: None, search=lambda *_, **__: answer(jobs, "jobs"))
        table.diagnosis = Diagnosis()
        is_skylet = ref.conn_id == "skylet"
        yield OpenConnection(table, None if is_skylet else Meter(client, table), None if is_skylet else client)


def owned(job, owner, on_cluster=False):
    """The job as SkyPilot lists it for this owner."""
    return replace(job, owner=owner, name=owner.job_name(), workspace=None if on_cluster else job.workspace)


def ago(seconds):
    return time.time() - seconds
