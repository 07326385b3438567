"""The routes. Those that are not async run in the API server's threads, and read only memory and Airflow's database."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import anyio
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from airflow_sky.airflow_api import identity
from airflow_sky.airflow_api.record import POOL, SERVICE
from airflow_sky.compat import TaskKey
from airflow_sky.errors import SkyError, SkyNotFoundError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.model import JobState
from airflow_sky.ui import database, sky
from airflow_sky.ui.access import Viewer, from_our_page, logged_in
from airflow_sky.ui.machines import Machines, machines_of
from airflow_sky.ui.overview import overview, read_ahead
from airflow_sky.ui.render import ASSETS, render
from airflow_sky.ui.run import run_tab
from airflow_sky.ui.tab import Tab, tab_of

app = FastAPI(openapi_url=None, dependencies=[Depends(logged_in)])
Person = Annotated[Viewer, Depends(logged_in)]

_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_CANCEL_TIME = 60.0


class Cancel(BaseModel):
    dag_id: str
    server: str
    job_id: int = Field(ge=1, lt=2**31)
    name: str
    cluster: str | None = None


@app.get("/")
def jobs_page(request: Request, viewer: Person, afterwards: BackgroundTasks) -> Response:
    view = overview(viewer, request.query_params)
    afterwards.add_task(read_ahead, viewer)  # those reads would slow the first page down
    return HTMLResponse(render("jobs.html", view=view, viewer=viewer), headers=_HEADERS)


@app.get("/run/{dag_id}/{run_id:path}")
def dag_run_tab(viewer: Person, dag_id: str, run_id: str, sort: str = "") -> Response:
    if not viewer.sees_tasks(dag_id):
        raise HTTPException(403, "Forbidden")
    view = run_tab(viewer, dag_id, run_id, sort)
    machines = machines_of(viewer, dag_id, run_id, view.found.lines.values())
    view.found.pending |= machines.pending
    return HTMLResponse(render("run.html", view=view, machines=machines), headers=_HEADERS)


@app.get("/task/{dag_id}/{task_id}/{map_index}/{run_id:path}")
def task_tab(viewer: Person, dag_id: str, task_id: str, map_index: str, run_id: str, job: str = "") -> Response:
    if not viewer.sees_tasks(dag_id):
        raise HTTPException(403, "Forbidden")
    index = int(map_index) if map_index.isdecimal() and len(map_index) < 10 else -1  # or Airflow's unfilled {MAP_INDEX}
    task = database.task(TaskKey(dag_id, run_id, task_id, index))
    view = tab_of(task, viewer, job) if task else Tab(note="Airflow has no such task instance.")
    is_served = task and task.record.kind in (POOL, SERVICE)
    machines = machines_of(viewer, dag_id, run_id, task_id=task_id) if is_served else Machines()
    view.pending |= machines.pending
    return HTMLResponse(render("task.html", view=view, machines=machines), 200 if task else 404, _HEADERS)


@app.get("/static/{name}")
def asset(name: str) -> Response:
    if name not in ASSETS:
        raise HTTPException(404)
    headers = _HEADERS | {"Cache-Control": "private, max-age=86400"}
    return Response(ASSETS[name], headers=headers, media_type=_TYPES[name.rpartition(".")[2]])


@app.post("/cancel", dependencies=[Depends(from_our_page)])
async def cancel(viewer: Person, asked: Cancel) -> dict[str, str]:
    """Cancel a job of a DAG whose task instances the viewer may edit, and note that in Airflow's audit log."""
    ref = await run_in_threadpool(_server_to_cancel_on, viewer, asked)
    this = await run_in_threadpool(identity.of_server)

    def is_meant(job: JobState) -> bool:
        owner = job.owner
        if not (owner and this.owns(owner) and (owner.airflow_id or owner.deployment)):  # with neither, it is anyone's
            return False
        return owner.dag_id == asked.dag_id and job.name.endswith(owner.key) and job.name == asked.name

    try:
        with anyio.fail_after(_CANCEL_TIME):
            job = await sky.cancel(ref, asked.job_id, is_meant, f"{viewer.name} asked in the web UI")
    except TimeoutError:
        raise HTTPException(504, "SkyPilot did not answer in time.") from None
    except SkyError as error:
        raise HTTPException(404 if isinstance(error, SkyNotFoundError) else 502, str(error)) from None
    if job.ended:
        return {"detail": f"Job {job.job_id} had already ended: {job.status}."}
    await run_in_threadpool(database.audit_cancel, viewer.name, TaskKey.of(job.owner), job.job_id, job.name)
    return {"detail": f"SkyPilot was asked to cancel job {job.job_id}. That can take 15 s to show."}


def _server_to_cancel_on(viewer: Viewer, asked: Cancel) -> BackendRef:
    if not viewer.edits(asked.dag_id):
        raise HTTPException(403, "Only someone who may edit the DAG's task instances can cancel its jobs.")
    for source in database.sources(asked.dag_id):
        if database.label(source.ref) == asked.server:
            return replace(source.ref, cluster=asked.cluster)
    raise HTTPException(404, "This DAG does not use that server.")
