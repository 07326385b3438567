"""SkyPilot's own reading of a task file, as the reference for ours.

Run as a script, in the sandbox's Python, this answers one JSON question on each line. It has no network.
"""

import json
import os
import subprocess
import sys


class Parser:
    def __init__(self, python, home):
        env = {"HOME": str(home), "PATH": os.environ["PATH"], "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([python, "-I", __file__], env=env, cwd=home, text=True, **pipes)

    def ask(self, **question):
        print(json.dumps(question), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


def _offline(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise OSError("the reference parser is offline")


def _read(text, envs=None, secrets=None, flags=None, num_nodes=None):
    from sky.client.cli import command
    from sky.utils import dag_utils

    dag = dag_utils.load_dag_from_yaml_str(text, envs and list(envs.items()), secrets and list(secrets.items()))
    flags = dict(flags or {})
    place = [flags.pop(name, None) for name in ("infra", "cloud", "region", "zone")]
    flags.update(zip(("cloud", "region", "zone"), command._handle_infra_cloud_region_zone_options(*place), strict=True))
    group = {name: getattr(dag, name, None) for name in ("primary_tasks", "termination_delay", "inter_connection")}
    tasks = []
    for task in dag.tasks:
        task.set_resources_override(command._parse_override_params(**flags))
        task.num_nodes = num_nodes or task.num_nodes
        config = task.to_yaml_config()
        for key in ("_user_specified_yaml", "file_mounts_mapping", "resources", *["name"][: len(dag.tasks) == 1]):
            config.pop(key, None)
        candidates = list(dict.fromkeys(json.dumps(it.to_yaml_config(), sort_keys=True) for it in task.resources))
        ordered = isinstance(task.resources, list) and len(candidates) > 1
        secrets = {name: value.get_secret_value() for name, value in task.secrets.items()}
        tasks.append([config, ordered, candidates if ordered else sorted(candidates), secrets])
    return {"execution": str(dag.execution), "tasks": tasks, **group}


def _serve():
    sys.addaudithook(_offline)
    answers, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)
    from sky.data import storage_utils
    from sky.utils import accelerator_registry, schemas

    accelerator_registry.canonicalize_accelerator_name = lambda name, cloud=None: name  # in place of a catalog
    for line in sys.stdin:
        question = json.loads(line)
        try:
            if "keys" in question:
                kinds = schemas.get_task_schema(), schemas.get_resources_schema(), schemas.get_storage_schema()
                answer = [list(kind["properties"]) for kind in kinds]
            elif "section" in question:
                service, job = schemas.get_service_schema(), schemas.get_task_job_schema()
                schema = {"properties": {"service": service, "job": job, **service["properties"]}}
                for name in question["section"]:
                    schema = schema["properties"][name]
                    schema = schema.get("anyOf", [schema])[-1]
                answer = list(schema["properties"])
            elif "folder" in question:
                answer = storage_utils.get_excluded_files(question["folder"])
            else:
                answer = _read(**question)
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer, default=str), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
