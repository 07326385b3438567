"""A function that fails on purpose, to try `airflow-sky get` and `airflow-sky debug` on."""

from __future__ import annotations

from pathlib import Path

from airflow.providers.common.compat.sdk import DAG, task

with DAG("sky_debug_a_failure", schedule=None, doc_md=__doc__, tags=["skypilot"]):

    @task.sky(outputs={"counts": "~/counts"}, poll_interval=3)
    def count():
        Path.home().joinpath("counts").write_text("4 2 0 1")

    counted = count()

    @task.sky(inputs={"~/counts": counted["outputs.counts"]}, outputs={"shares": "~/shares"}, poll_interval=3)
    def share(total: int):
        with Path.home().joinpath("shares").open("w") as shares:
            for number in Path.home().joinpath("counts").read_text().split():
                print(total / int(number), file=shares)

    share(total=100)
