"""Runs a blocking and a deferred task on clusters that are slow to come, and prints how that went as JSON."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from airflow.sdk import DAG

from airflow_sky.operators import SkyClusterJobOperator
from tests.support.tasks import execute, keep_xcoms_here
from tests.support.virtual_time import Recorder


def run(cluster, deferrable):
    options = {"cluster": cluster, "down": True, "spec": "run: echo ::sky-result::1", "deferrable": deferrable}
    log, task = Recorder(), SkyClusterJobOperator(task_id="task", dag=DAG("dag"), **options)
    returned = execute(log(task))
    return {"returned": returned, "deferrals": task.deferrals, "log": log.text}


if __name__ == "__main__":
    keep_xcoms_here(setattr)
    with ThreadPoolExecutor() as pool:
        print(json.dumps(list(pool.map(run, [f"{sys.argv[1]}-a", f"{sys.argv[1]}-b"], [False, True]))))
