"""A running Airflow 2. It has no API server, so a person's actions go through its command and its database."""

import json
import re

from tests.support.airflow import Airflow

_RECORD = re.compile(r"^(\d{4}-\S+)\|(.*?)\n(?=\d{4}-\S+\||\Z)", re.MULTILINE | re.DOTALL)
_ERROR = re.compile(r"^(?:\w+\.)+(\w+(?:Error|Exception)): ", re.MULTILINE)


class Airflow2(Airflow):
    parts = ("scheduler", "triggerer")

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.env |= {
            "AIRFLOW__LOGGING__LOG_FORMAT": "%(asctime)s|%(message)s",
            "AIRFLOW__SCHEDULER__DAG_DIR_LIST_INTERVAL": "1",
            "AIRFLOW__SCHEDULER__MIN_FILE_PROCESS_INTERVAL": "3600",
            "AIRFLOW__SCHEDULER__JOB_HEARTBEAT_SEC": "2",
        }

    def wait_for_api(self):
        pass

    def add_connection(self, conn_id, **fields):
        self.command("connections", "add", conn_id, "--conn-json", json.dumps(fields))

    def set_variable(self, key, value):
        self.command("variables", "set", key, value)

    def trigger(self, dag_id, run_id, conf):
        self.command(
            "dags", "trigger", dag_id, "--run-id", run_id, "--conf", json.dumps(conf), "--no-replace-microseconds"
        )

    def clear(self, dag_id, run_id, tasks):
        self.command("tasks", "clear", dag_id, "--task-regex", f"^({'|'.join(tasks)})$", "--yes")

    def mark(self, dag_id, run_id, task, state):
        self.sql("UPDATE task_instance SET state = %s WHERE dag_id = %s AND task_id = %s", state, dag_id, task)

    def xcom_value(self, stored):
        return json.loads(bytes(stored))

    def read_log(self, path):
        for timestamp, event in _RECORD.findall(path.read_text()):
            last = [*_ERROR.finditer(event)][-1:] if "Traceback" in event else []
            errors = [{"exc_type": it[1], "exc_value": event[it.end() :].rstrip()} for it in last]
            yield {"timestamp": timestamp, "event": event, "error_detail": errors}
