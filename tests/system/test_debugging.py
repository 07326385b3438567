"""`airflow-sky get`, `debug` and `forget` on tasks that have failed on a real scheduler."""

import json
import re
import subprocess

import pytest

from tests.support.waiting import wait_for

pytestmark = pytest.mark.side_by_side


def command(case, name, task, *more):
    """Return what it has printed, also about what it did."""
    program = [case.airflow.programs / "airflow-sky", name, case.name, case.run_id, task, *map(str, more)]
    done = subprocess.run(program, env=case.airflow.env, cwd=case.folder, capture_output=True, text=True)
    return f"{done.stderr}{done.stdout}exit {done.returncode}"


def run_line(case, said, title="Run the job", typed=""):
    line = re.search(f"{title}: +(.*)", said)[1]
    return subprocess.run(line, shell=True, env=case.airflow.env, input=typed, capture_output=True, text=True)


def connect_a_store(case):
    (store := case.folder / "store").mkdir()
    extra = json.dumps({"store": f"file://{store}"})
    case.connect(f"{case.name}_store", conn_type="skypilot", host=case.sky_url, extra=extra)
    return store


def contents(folder):
    return {str(it): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


def test_the_recipe(case):
    case.use_example("debug_a_failure")
    case.trigger()
    assert case.wait_for_run() == "failed"
    assert re.search(r"(?s)partial.files. `airflow-sky get` downloads it.*ZeroDivisionError", case.error("share"))
    assert command(case, "get", "share").endswith("shares.partial\nexit 0")
    assert (case.folder / "shares.partial").read_text() == "25.0\n50.0\n"
    said = command(case, "debug", "share", "--local", "here")
    assert "Nothing has changed since the try" in said
    shown = run_line(case, said, "Under pdb", "p total\nc\np number\nc\n").stdout
    assert re.search(r"(?s)\(Pdb\) 100\n.*has raised ZeroDivisionError.*\(Pdb\) '0'\n", shown)


@pytest.mark.full
def test_a_try_is_set_up_again_and_its_run_is_left_as_it_was(case):
    case.listened_to = True  # or the task's record loses its owner when it ends
    (code := case.folder / "code").mkdir()
    (code / "fit.sh").write_text('echo "$(cat ~/data/a ~/ckpt/n ~/built) ${#KEY} $RATE" | xargs > $REPORT')
    (data := case.folder / "data").mkdir()
    (data / "a").write_text("input\n")
    store = connect_a_store(case)
    case.airflow.set_variable(case.name, "planted-secret")
    run = "bash fit.sh; echo $(( $(cat ~/ckpt/n 2>/dev/null || echo 0) + 1 )) > ~/ckpt/n; echo half > ~/model; exit 3"
    spec = {"workdir": str(code), "setup": "echo built > ~/built", "run": run}
    case.start_dag(f"""
        SkyJobOperator.partial(
            task_id="job", spec={spec!r}, sky_conn_id="{case.name}_store", checkpoint="~/ckpt", deferrable=True,
            inputs={{"~/data": "file://{data}"}}, outputs={{"model": "~/model"}},
            secrets={{"KEY": "{{{{ var.value.{case.name} }}}}"}},
        ).expand(envs=[{{"RATE": "0.1", "REPORT": "{case.folder}/report"}}])
    """)
    assert case.wait_for_run() == "failed"
    assert "is mapped. Give --map-index" in command(case, "get", "job")
    job, report = ("job", "--map-index", 0), case.folder / "report"
    assert "It has: model, checkpoint" in command(case, "get", "job", "weights", *job[1:])
    assert command(case, "get", *job, "--to", "got").endswith("got/model.partial\ngot/checkpoint\nexit 0")
    assert (case.folder / "got/checkpoint/n").read_text() == "1\n"
    assert "There is already something at got/" in command(case, "get", *job, "--to", "got")

    xcoms = "SELECT key, value::text FROM xcom WHERE dag_id = %s ORDER BY key"
    before = contents(store), case.airflow.sql(xcoms, case.name)
    (code / "notes").touch()
    said = command(case, "debug", *job, "--local", "here")
    assert f"{code} has changed. It is used as it is now" in said
    assert (run_line(case, said).returncode, report.read_text()) == (3, "input 1 14 0.1\n")

    said = command(case, "debug", *job, "--idle-minutes", 5)
    cluster, line = re.search(r"ssh (debug-\S+)\nRun the job: +(.*)", said).groups()
    case.cluster = cluster
    [record] = case.raw.call("/status", cluster_names=[cluster])
    assert (record["autostop"], record["to_down"]) == (5, True)
    case.raw.call("/exec", task=json.dumps({"run": f"env -i HOME=$HOME {line}"}), cluster_name=cluster)
    wait_for(lambda: report.read_text() == "input 1 built 14 0.1\n", "the job's line", 120)
    ours = contents(case.folder) | {
        name: it for home in case.sandbox.directory.rglob("airflow-sky-debug") for name, it in contents(home).items()
    }
    assert [name for name, it in ours.items() if b"planted-secret" in it] == []
    assert any(name.endswith("airflow-sky-debug/run") for name in ours)
    assert (contents(store), case.airflow.sql(xcoms, case.name)) == before

    def cleared():
        tries = case.column("try_number", index=0)
        case.clear()
        wait_for(lambda: case.column("try_number", index=0) > tries, "the next try")
        case.wait_for_end(index=0)
        case.wait_for_run()
        return case.log(attempt=tries + 1)

    (code / "notes").unlink()
    assert "resumes from the checkpoint of try 1" in cleared()
    assert "starts afresh when it is cleared" in command(case, "forget", *job)
    assert "starts afresh: there is no checkpoint" in cleared()


@pytest.mark.full
def test_a_function_on_a_cluster_that_is_kept_from_the_reaper(case):
    case.cluster = "kept-function"
    case.start_dag("""
        @task.sky(cluster="kept-function", down=True, keep_on_failure=datetime.timedelta(hours=1), deferrable=True)
        def job(number):
            return 1 / number

        @task.sky(cluster="warm")
        def zero():
            return 0

        job(zero())
    """)
    assert (case.wait_for_run(), case.xcom(task="zero")) == ("failed", 0)
    assert re.search("(?s)Cluster kept-function is kept until .*ZeroDivisionError", case.error())
    case.airflow.command("reap", "--cancel", program="airflow-sky")
    [record] = case.raw.call("/status", cluster_names=[case.cluster])
    assert (record["status"], record["autostop"], record["to_down"]) == ("UP", 60, True)


@pytest.mark.full
def test_a_functions_retry_goes_on_from_its_checkpoint(case):
    connect_a_store(case)
    case.start_dag(f"""
        @task.sky(sky_conn_id="{case.name}_store", checkpoint="~/ckpt", retries=1, retry_delay=1)
        def job():
            from pathlib import Path

            if (step := Path.home() / "ckpt/step").exists():
                return step.read_text()
            step.write_text("from the first try")
            raise RuntimeError

        job()
    """)
    assert (case.wait_for_run(), case.xcom()) == ("success", "from the first try")
