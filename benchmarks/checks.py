"""Times what a user's CI runs: `airflow-sky lint`, a DAG under `sky_fake`, and an upload's ignore rules.

The baselines are Airflow's own parse, the same DAG with tasks that do nothing, and the same folder with no rules.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _common import sized

BIN = Path(sys.executable).parent
MANY = """
from airflow.sdk import DAG, task
from airflow_sky.operators import SkyJobOperator
@task.sky
def function(x): return x + 1
with DAG("many"):
    for at in range({count} // 4):
        function.override(task_id=f"function{{at}}")(at)
        SkyJobOperator.partial(task_id=f"mapped{{at}}", yaml_file=f"{{at}}.yaml").expand(envs=[{{"A": 1}}, {{"A": 2}}])
        SkyJobOperator(task_id=f"file{{at}}", yaml_file=f"{{at}}.yaml", envs={{"A": "{{{{ ds }}}}"}})
        SkyJobOperator(task_id=f"spec{{at}}", spec={{"run": "a"}}, sky_resources={{"accelerators": "L4"}})
"""
PARSE = "from airflow_sky.compat import load_dags; assert load_dags('.', '.').dags"
TEN = """
from airflow.sdk import DAG, BaseOperator, chain
from airflow_sky.operators import SkyJobOperator
class Idle(BaseOperator):
    def execute(self, context): return {"a": 1}
with DAG("ours") as ours:
    chain(*(SkyJobOperator(task_id=f"t{at}", spec={"run": "a"}, deferrable=False) for at in range(10)))
with DAG("deferred") as deferred:
    chain(*(SkyJobOperator(task_id=f"t{at}", spec={"run": "a"}, deferrable=True) for at in range(10)))
with DAG("idle") as idle:
    chain(*(Idle(task_id=f"t{at}") for at in range(10)))
"""
TEST = """
import statistics, time
pytest_plugins = ["airflow_sky.testing"]
def test(sky_fake):
    import ten
    ten.idle.test()
    times = {{"idle": [], "ours": [], "deferred": []}}
    for name in [*times] * {runs}:
        started = time.perf_counter()
        assert getattr(ten, name).test().state == "success"
        times[name].append(time.perf_counter() - started)
    said = [f"{{name}} {{statistics.median(it):.2f}} s (first {{it[0]:.2f}} s)" for name, it in times.items()]
    open("times", "w").write("; ".join(said))
"""


def timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def medians(runs, *calls):
    return map(statistics.median, zip(*([timed(call) for call in calls] for _ in range(runs)), strict=True))


def run(folder, *command):
    env = os.environ | {"AIRFLOW_HOME": str(folder), "AIRFLOW__CORE__LOAD_EXAMPLES": "0", "PYTHONPATH": "dags"}
    subprocess.run([BIN / command[0], *command[1:]], cwd=folder, env=env, check=True, capture_output=True)


def lint(folder, count, runs):
    (folder / "many.py").write_text(MANY.format(count=count))
    for at in range(count // 4):
        (folder / f"code{at}").mkdir()
        (folder / f"{at}.yaml").write_text(f"workdir: code{at}\nrun: python 0.py\nresources: {{accelerators: L4}}")
        for name in range(20):
            (folder / f"code{at}/{name}.txt").write_text("text")
    ours, parse = medians(
        runs, lambda: run(folder, "airflow-sky", "lint", "--strict", "."), lambda: run(folder, "python", "-c", PARSE)
    )
    print(f"lint, {count} tasks: {ours:.2f} s; the parse alone {parse:.2f} s")


def fake(folder, runs):
    (folder / "dags").mkdir()
    (folder / "dags/ten.py").write_text(TEN)
    (folder / "test_ten.py").write_text(TEST.format(runs=runs))
    run(folder, "airflow", "db", "migrate")
    run(folder, "pytest", "test_ten.py")
    print(f"dag.test(), ten tasks: {(folder / 'times').read_text()}")


def ignore(folder, count, runs):
    from airflow_sky.spec.bundle import Bundle
    from airflow_sky.spec.load import load_spec

    for at in range(count):
        (parent := folder / f"package{at % 20}/module{at % 1000}").mkdir(parents=True, exist_ok=True)
        (parent / f"{at}.py").touch()
    kinds = ("*.x{}", "build{}/", "**/cache{}/**/*.bin", "/top{}/a*", "!keep{}.x1")
    rules, sources = "\n".join(kinds[at % 5].format(at) for at in range(150)), load_spec("workdir: .", base_dir=folder)

    def listed(text):
        (folder / ".skyignore").write_text(text)
        assert len(Bundle(sources.sources).paths()) >= count

    ours, none = medians(runs, lambda: listed(rules), lambda: listed(""))
    print(f"listing {count:,} files: {ours:.2f} s with 150 patterns; {none:.2f} s with none")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=sized(5, 1))
    parser.add_argument("--tasks", type=int, default=sized(200, 4))
    parser.add_argument("--files", type=int, default=sized(20_000, 20))
    args = parser.parse_args()
    for measure, *sizes in ((lint, args.tasks), (fake,), (ignore, args.files)):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), *sizes, args.runs)


if __name__ == "__main__":
    main()
