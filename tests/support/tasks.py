"""Runs an operator or a sensor in this process. Kills and clears need the system tier."""

import asyncio
import collections
import datetime
import functools
import importlib
import json
import uuid
from types import SimpleNamespace

from airflow.sdk.exceptions import TaskDeferred

STARTED = datetime.datetime(2026, 1, 1, tzinfo=datetime.timezone.utc)
# What a cache hit's returned dict has in place of the first run's values.
FROM_CACHE = {
    **dict.fromkeys(("queue_time", "cluster", "resources")),
    **{"cached": True, "cost": 0, "cost_is_estimate": False},
}
_xcoms, _histories = {}, {}
pushed = collections.defaultdict(dict)  # the XComs for users, by run id


def keep_xcoms_here(patch, histories=_histories):
    """`patch` sets an attribute, as `setattr` does. Services' histories outlive it, for tests that run side by side."""
    from airflow_sky.compat import state
    from airflow_sky.serving import history

    def keep(task, key, value, in_backend=False):
        _xcoms.setdefault(task.run_id, {})[key] = json.dumps(value)

    patch(state, "xcom_set", keep)
    patch(
        state, "xcom_get", lambda task, key, in_backend=False: json.loads(_xcoms.get(task.run_id, {}).get(key, "null"))
    )
    patch(state.ExecutionApi, "task_state", lambda self, task: "running")
    patch(history, "read_history", lambda _, *where: history.History.decode(json.loads(histories.get(where, "{}"))))
    patch(history, "write_history", lambda _, name, url, it: histories.update({(name, url): json.dumps(it.encode())}))


def where_every_task_is(state):
    """Stands in for Airflow's database, for the reaper."""
    nothing = {"has_database": False, "has_api": False, "scope": None, "variables": {}}
    return SimpleNamespace(task_state=lambda task: state, run_is_live=lambda *run: False, **nothing)


def context(run_id=None, try_number=1, max_tries=0, map_index=-1, **of_run):
    from airflow_sky.compat import secret_sources

    ti = SimpleNamespace(dag_id="dag", run_id=run_id or uuid.uuid4().hex, task_id="task", map_index=map_index)
    ti.try_number, ti.max_tries = try_number, max_tries
    ti.xcom_push = lambda key, value: pushed[ti.run_id].update({key: value})
    run = SimpleNamespace(start_date=STARTED, run_id=ti.run_id, **of_run)
    return {"ti": ti, "task_instance": ti, "dag_run": run, "var": secret_sources()["var"]}


def request_of(task, found):
    return task._request(found, task._xcoms(found))


def planned(task, found=None, with_files=True):
    """The plan that a job operator's try would send."""
    request, running = request_of(task, found := found or context()), task._task_context(found)
    plan = request.plan(running, running.owner())
    return request.with_files(plan, running.owner(), task.log) if with_files else plan


def execute(task, meanwhile=lambda: None, **where):
    """Each deferral goes through JSON both ways, as in Airflow. `task.deferrals` gets the triggers' names.

    `meanwhile` is called before each resume.
    """
    where = {"run_id": uuid.uuid4().hex, **where}
    _xcoms[where["run_id"]], step, task.__dict__["deferrals"] = {}, task.execute, []
    while True:
        try:
            return step(context(**where))
        except TaskDeferred as deferral:
            path, arguments = _through_json(deferral.trigger.serialize())
            module, _, name = path.rpartition(".")
            trigger = getattr(importlib.import_module(module), name)(**arguments)
            trigger._log = task.log
            task.deferrals.append(name)
            event = _through_json(asyncio.run(_first(trigger.run())).payload)
            meanwhile()
            step = functools.partial(
                task.resume_execution, deferral.method_name, {**(deferral.kwargs or {}), "event": event}
            )


def _through_json(value):
    """Only Airflow's own triggers hold more than JSON."""
    return value if "DateTime" in repr(value) else json.loads(json.dumps(value))


async def _first(events):
    return await anext(events)
