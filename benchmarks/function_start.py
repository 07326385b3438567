"""Time from the start of a job's `run` to its function's first line, on a machine that has run it before.

The baseline is the same Python, started by bash with nothing to do.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _common import sized

DAG = """
    import time
    from airflow.sdk import DAG, task
    from features import Scaler
    with DAG("dag") as dag:
        @task.sky(requirements=["--no-index", "{wheel}"])
        def job(values):
            started = time.time()
            import needed
            return started if Scaler().fit(values) else None
        job([1, 2, 3])
"""


def measure(root, extra, runs):
    import uv

    from tests.support import functions
    from tests.support.pythons import wheel

    os.environ["AIRFLOW_CONN_SKYPILOT_DEFAULT"] = json.dumps(
        {"conn_type": "skypilot", "host": "unused", "extra": extra}
    )
    node = functions.Node(root / "node", functions.image(root / "image", ()))
    node.path += f":{os.path.dirname(uv.find_uv_bin())}"
    dags = functions.copy_bundle(root / "dags")
    functions.write(dags, {"dag.py": DAG.format(wheel=wheel(root / "wheels", "needed"))})
    sys.path.append(str(dags))
    task, ours, bare = functions.load(dags / "dag.py").dag.get_task("job"), [], []
    for _ in range(1 + runs):
        run, started = node.start(task), time.time()
        ours.append(functions.conclude(task, run()) - started)
        started = time.time()
        bare.append(
            float(subprocess.check_output(["bash", "-c", f"{node.python} -c 'import time; print(time.time())'"]))
            - started
        )
    print(
        f"{'with' if extra else 'without'} a store: first job {ours[0]:.2f} s, later ones "
        f"{statistics.median(ours[1:]):.2f} s; Python alone {statistics.median(bare):.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=sized(7, 1))
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name:
        os.environ["AIRFLOW_HOME"] = f"{name}/airflow"
        measure(Path(name, "plain"), {}, runs)
        measure(Path(name, "stored"), {"store": f"file://{name}"}, runs)


if __name__ == "__main__":
    main()
