"""What importing the operators adds to a DAG file, beside what Airflow's own BashOperator adds."""

import os
import statistics
import subprocess
import sys

from _common import sized

RUNS = sized(7, 1)
PROBE = """
import time
from airflow.sdk import BaseOperator
started = time.perf_counter()
import {module}
print(time.perf_counter() - started)
"""


def milliseconds(module):
    return 1000 * float(subprocess.check_output([sys.executable, "-c", PROBE.format(module=module)]).split()[-1])


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    modules = ("airflow_sky.operators", "airflow.providers.standard.operators.bash")
    rounds = [[milliseconds(module) for module in modules] for _ in range(RUNS)]
    for module, times in zip(modules, zip(*rounds, strict=True), strict=True):
        print(f"import {module}: {statistics.median(times):.1f} ms (median of {RUNS})")
