"""The bundle's functions under `@task` and under `@task.sky`, on a real scheduler and a real pool."""

import inspect
import json

import pytest

from tests.support import functions

pytestmark = pytest.mark.full
COLLECT = """
import dataclasses, datetime as _datetime
from airflow_sky.compat import allow_in_xcom
allow_in_xcom(Metrics), allow_in_xcom(Network)
{described}
with dag:
    others = list(dag.tasks)
    @task(trigger_rule="all_done")
    def collect(ti):
        return {{it.task_id: described(ti.xcom_pull(it.task_id)) for it in others}}
    others >> collect()
"""


@pytest.mark.timeout(2400)
def test_the_same_answers(new_case, tmp_path):
    with new_case("science_sky") as case:
        airflow = case.airflow
        if airflow.version < (3, 2):
            pytest.skip("the bundle is written for Airflow 3.2")
        (tmp_path / "store").mkdir()
        extra = json.dumps({"store": f"file://{tmp_path}/store"})
        case.connect("science_store", conn_type="skypilot", host=case.sky_url, extra=extra)
        case.raw.apply_pool("science", setup="true", resources={"cpus": 4})
        options = {"sky_conn_id": "science_store", "sky_pool": "science", "sky_resources": {"cpus": 1}}
        options |= {"envs": {"AIRFLOW_SKY_PYTHON": str(functions.image(tmp_path / "image"))}}
        folder = functions.copy_bundle(tmp_path / "bundle", poll_interval=3, deferrable=True, **options)
        described = inspect.getsource(functions.described).replace("datetime.datetime", "_datetime.datetime")
        for path in folder.glob("science*.py"):
            path.write_text(path.read_text() + COLLECT.format(described=described))
        for path in sorted(folder.iterdir(), key=lambda it: it.name.startswith("science")):
            path.rename(airflow.dags / path.name)
        found = []
        for case.name in ("science", "science_sky"):
            airflow.wait_for_dag(case.name, f"{case.name}.py")
            run = {"dag_run_id": "run", "logical_date": "2026-01-02T00:00:00Z", "conf": {"seed": 1}}
            airflow.api("POST", f"/dags/{case.name}/dagRuns", run)
            case.wait_for_run(1800)
            rows = airflow.sql("SELECT task_id, state, try_number FROM task_instance WHERE dag_id = %s", case.name)
            answers = case.xcom(task="collect")
            found.append({name: (state, tries, answers[name]) for name, state, tries in rows if name != "collect"})
        case.raw.call("/jobs/pool_down", pool_names=["science"])
        plain, sky = found
        assert len(sky) > 40
        differing = {name for name in sky if sky[name] != plain[name]}
        # Under `@task` these change on their way, as tuples that become lists do. The unit tests compare their values.
        inexact = {"text_enum", "standard_types", "other_keys", "collections_"}
        assert {plain[name][0] for name in differing - inexact} == {"failed"}, json.dumps(found)
        assert differing - inexact <= functions.BEYOND_XCOM
        assert sky["text_enum"] == ("success", 1, "tuple(Optimizer.ADAM, 'ADAM')")
        assert {sky[name][0] for name in functions.BEYOND_XCOM | inexact} == {"success"}
        assert "'loss', 'nan'" in sky["not_a_number"][2]
        assert "from a logger" in case.log("logs")
