"""`airflow-sky lint`, in a process that has no database and no connection."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.case import EXAMPLES
from tests.support.functions import write

HEAD = """\
from airflow.sdk import DAG, Variable, task
from airflow_sky.operators import *
from airflow_sky.sensors import *
"""
# A comment gives what is expected at its line.
WRONG = """
class Own(SkyJobOperator):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
with DAG("wrong", params={"file": "absent.yaml"}):
    SkyJobOperator(task_id="neither")  # error: Give either yaml_file or spec
    Own(task_id="both", spec="run: a", yaml_file="ok.yaml")  # error: Give either
    SkyJobOperator(task_id="absent", yaml_file="{{ params.file }}")  # error: absent.yaml cannot be read
    SkyJobOperator(task_id="typo", yaml_file="typo.yaml")
    SkyJobOperator(task_id="upload", spec={"run": "a", "workdir": "absent"})  # error: absent does not exist
    SkyJobOperator(task_id="pool", yaml_file="ok.yaml", pool="gpus")  # warning: write sky_pool
    SkyJobOperator(task_id="logs", yaml_file="ok.yaml", logs="all")  # error: logs must be one of
    SkyJobOperator(task_id="free", spec="run: a", max_cost=5, wait_for_completion=False)  # error: nothing watches
    SkyletJobOperator(task_id="cost", command="a", default_args={"max_cost": 5})  # error: knows no prices
    SkyJobOperator(task_id="out", yaml_file="ok.yaml", outputs={"a b": "x"})  # error: outputs maps names
    SkyJobOperator(task_id="jinja", yaml_file="ok.yaml", envs={"A": "{{ ds }"})  # error: envs cannot be read
    SkyJobOperator(task_id="name", yaml_file="ok.yaml", envs={"A": "{{ dss }}"})  # warning: 'dss' is undefined
    SkyJobOperator.partial(task_id="res", resources={"cpus": 4}).expand(spec=["run: a"])  # error: Pass sky_resources
    SkyJobOperator.partial(task_id="each").expand(yaml_file=["ok.yaml", "no.yaml"])  # error: no.yaml cannot be read
    SkyJobOperator.partial(task_id="kw", spec="run: a").expand_kwargs([{"num_nodes": "x"}])  # error: num_nodes must
    SkyClusterJobOperator(task_id="cluster", spec="run: a", cluster="a b")  # error: cluster must start
    SkyPoolApplyOperator(task_id="apply", sky_pool="a", yaml_file="ok.yaml")  # error: A pool needs `workers`
    SkyServiceApplyOperator(task_id="serve", service="a", yaml_file="ok.yaml")  # error: needs a `service:` section
    SkyServiceDownOperator(task_id="retire", service="a*")  # error: service must start
    SkyServiceSensor(task_id="served", service="a", min_replicas=0)  # error: min_replicas must be
    SkyletJobOperator(task_id="command", command=" ")  # error: command must be
    SkyJobExitCodeSensor(task_id="sense", job_id=1, allowed_exit_codes=[])  # error: could never pass
    SkyCancelOperator(task_id="cancel")  # error: exactly one
    @task.sky
    def function(x, ti):
        ti.xcom_push("a", x)  # error: ti cannot go to a job
    function.expand(x=[1, 2])
    @task.sky(requirements="absent.txt")
    def needs(): pass
    needs()  # error: absent.txt cannot be read
    made = SkyJobOperator(task_id="made", yaml_file="ok.yaml", outputs={"model": "out"})
    SkyJobOperator(task_id="a", spec="run: a", inputs={"m": made.output["outputs.modle"]})  # error: no output modle
    SkyJobOperator(task_id="b", spec="run: a", inputs={"m": [made.output]})  # error: task made returns a dict
    SkyJobOperator(task_id="c", spec="run: a", inputs={"m": "data/{{ ds }}.csv"})  # error: must be an s3://
    SkyJobOperator(task_id="d", spec="run: a", envs="{{ var.json.envs }}")  # error: render_template_as_native_obj
    SkyJobOperator(task_id="e", spec="run: a", envs={"A": "{{ var.token }}"})  # warning: no attribute 'token'
    SkyJobOperator(task_id="f", spec={"setup": "a", "run": "b"}, sky_pool="gpus")  # error: would ignore the `setup`
    SkyJobOperator(task_id="g", spec="run: a", ignore_changes=5)  # error: must be a list of names
    unread = SkyJobOperator(task_id="h", spec="run: a", logs="off")  # error: A later task takes this one's result
    SkyJobOperator(task_id="i", spec="run: a", envs={"A": unread.output["result"]})
    served = {"service": {"readiness_probe": {"path": "/", "period": 5}}, "resources": {"ports": 80}, "run": "a"}
    SkyServiceApplyOperator(task_id="probe", service="a", spec=served)  # warning: the key `period` is unknown
    rule = {"metric": "loss", "mode": "min", "after": 3}
    SkyJobOperator(task_id="single", spec="run: a", stop_early=rule)  # error: compares the trials of a mapped task
    SkyJobOperator(task_id="budget", spec="run: a", max_run_cost=-1)  # error: max_run_cost must be
    trials = SkyJobOperator.partial(task_id="j", stop_early=rule).expand(spec=["run: a"])  # warning: none_failed
    trials >> SkyJobOperator(task_id="best", spec="run: a")
    SkyJobOperator(task_id="later", yaml_file="{{ dag_run.conf['file'] }}")  # note: known only when it runs
"""
RIGHT = """
with DAG("right", render_template_as_native_obj=NATIVE, params={"n": 2, "model": ""}):
    SkyJobOperator(task_id="asked", spec="run: a", inputs={"~/m": "{{ params.model }}"})
    @task
    def values(): return [{}]
    first = SkyJobOperator(
        task_id="first", yaml_file="needs_day.yaml", envs=values(), pool="limit", sky_pool="", outputs={"a": "a"},
        secrets={"KEY": "{{ var.value.key }}", "PASS": "{{ conn.db.password }}"}, credentials={"aws": "aws"},
        num_nodes="{{ dag_run.conf.get('n', 1) | int }}", cache="{{ ds }}", num_jobs="{{ params.n }}",
        sky_resources={"accelerators": "{{ var.value.gpu }}:{{ params.n }}", "use_spot": "{{ var.json.a.spot }}"},
    )
    SkyJobOperator(task_id="case", spec="run: a", workdir="{{ var.value.dir | upper }}")
    SkyJobOperator(task_id="rendered", yaml_file="template.yaml", render_yaml=True)
    SkyJobOperator(task_id="path", spec={"workdir": "{{ ds }}", "run": "a"}, inputs={"a": first.output["outputs.a"]})
    SkyJobOperator.partial(task_id="mapped", yaml_file="needs_day.yaml").expand(envs=values())
    SkyJobOperator.partial(task_id="kwargs", yaml_file="needs_day.yaml").expand_kwargs(values())
    SkyJobStatusSensor(task_id="sensor", job_id=first.output)
    @task.sky(index_urls_from_connection_ids=["index"])
    def function(x, y, ds, logical_date, dag_run, params): return [x, ds, logical_date, dag_run.conf, params]
    function.partial(y=first.output).expand(x=values())
"""
FILES = {
    "ok.yaml": "run: a",
    "typo.yaml": "run: a\nresources:\n  acelerators: L4  # warning: Did you mean `accelerators`?",
    "needs_day.yaml": "run: a\nenvs:\n  DAY:",
    "template.yaml": "run: a {{ logical_date.year }} {{ macros.ds_add(ds, 1) }} {{ ti.xcom_pull('a')['b'] }}",
}


def lint(folder, *arguments):
    env = os.environ | {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{folder}/none.db"}
    command = [Path(sys.executable).with_name("airflow-sky"), "lint", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert not (folder / "none.db").exists()
    return done


def test_each_mistake_is_reported_at_its_line_and_nothing_else(tmp_path):
    right = {
        f"right_{it}.py": HEAD + RIGHT.replace("NATIVE", str(it)).replace("right", f"r{it}") for it in (True, False)
    }
    broken = HEAD + "raise ValueError('one\\n  two')  # error: cannot be imported: ValueError: one two"
    write(tmp_path, files := FILES | right | {"wrong.py": HEAD + WRONG, "broken.py": broken})
    done = lint(tmp_path, ".", "--json")
    found = {(it["file"], it["line"]): it for it in json.loads(done.stdout)["findings"]}
    for name, text in files.items():
        for number, line in enumerate(text.split("\n"), 1):
            if expected := re.search(r"# (error|warning|note): (.*)", line):
                finding = found.pop((name, number), {"severity": None, "message": line})
                assert (finding["severity"], expected[2] in finding["message"]) == (expected[1], True), finding
    assert (found, done.returncode, done.stderr) == ({}, 1, "Tasks: 59. Errors: 32. Warnings: 6.\n")


@pytest.mark.parametrize(("options", "code"), [((), 0), (("--strict",), 1)])
def test_a_warning_fails_only_if_strict(tmp_path, options, code):
    dag = textwrap.dedent(f"{HEAD}with DAG('d'):\n    SkyJobOperator(task_id='t', yaml_file='typo.yaml')")
    write(tmp_path, FILES | {"dag.py": dag})
    done = lint(tmp_path, "dag.py", *options)
    said = "typo.yaml:3: warning: the key `acelerators` is unknown. Did you mean `accelerators`? [d.t]\n"
    assert (done.stdout, done.returncode) == (said, code)


def test_the_examples_are_clean(tmp_path):
    done = lint(tmp_path, EXAMPLES, "--strict")
    assert (done.stdout, done.returncode) == ("", 0)
