"""SkyPilot's REST API over plain httpx, so that the sandbox is tested without our client."""

import contextlib
import hashlib
import io
import json
import zipfile

import httpx
import yaml

from tests.support.waiting import wait_for

USER = {"SKYPILOT_USER_ID": "tester", "SKYPILOT_USER": "tester"}


class RequestFailed(Exception):
    pass


class Raw:
    def __init__(self, url, **options):
        self.http = httpx.Client(base_url=url, timeout=180, trust_env=False, **options)
        self.http.headers.update(
            {"X-SkyPilot-API-Version": "62", "X-SkyPilot-Version": "0.14.1", "Connection": "close"}
        )

    def send(self, path, **body):
        return self.http.post(path, json={"env_vars": USER, **body}).raise_for_status()

    def result(self, sent):
        record = self.http.get("/api/get", params={"request_id": sent.headers["X-Skypilot-Request-ID"]}).json()
        if "detail" in record:
            error = json.loads(record["detail"]["error"])
            raise RequestFailed(f"{error['type']}: {error['message']}")
        return json.loads(record["return_value"])

    def call(self, path, **body):
        return self.result(self.send(path, **body))

    def launch(self, *documents, **body):
        return self.call("/jobs/launch", task=yaml.safe_dump_all(documents), name=None, **body)["job_id"][0]

    def rows(self, *job_ids):
        rows = self.call("/jobs/queue/v2", job_ids=job_ids, all_users=True)["jobs"]
        return sorted(rows, key=lambda row: (row["job_id"], row["task_id"]))

    def wait(self, job_id, **wanted):
        """The job's rows, once all of them have the wanted values: by default, once the job is wholly over."""
        wanted = wanted or {"schedule_state": "DONE"}

        def check():
            rows = self.rows(job_id)
            if all(wanted.items() <= row.items() for row in rows):
                return rows
            assert rows[0]["schedule_state"] != "DONE", [(row["status"], row["failure_reason"]) for row in rows]

        return wait_for(check, f"{wanted} for job {job_id}")

    def log(self, job_id, **body):
        return self.send("/jobs/logs", **{"job_id": job_id, "follow": False, **body}).text

    def apply_pool(self, name, **task):
        self.call(
            "/jobs/pool_apply", pool_name=name, mode="rolling", task=yaml.safe_dump({"pool": {"workers": 1}, **task})
        )
        wait_for(lambda: self.pools(name)[0]["status"] == "READY", f"pool {name} READY")

    def workspace(self, name):
        """Make a workspace, and return its id. Before SkyPilot 0.14.3 that is its name."""
        with contextlib.suppress(RequestFailed):  # another test has made it
            self.call("/workspaces/create", workspace_name=name, config={})
        found = self.result(self.http.get("/workspaces").raise_for_status())
        return next(key for key, config in found.items() if config.get("name", key) == name)

    def pools(self, *names):
        return self.call("/jobs/pool_status", pool_names=names)

    def upload(self, files):
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as zipped:
            for name, text in files.items():
                zipped.writestr(name, text)
        blob = hashlib.sha256(archive.getvalue()).hexdigest()
        params = {"user_hash": USER["SKYPILOT_USER_ID"], "upload_id": blob, "chunk_index": 0, "total_chunks": 1}
        self.http.post("/upload_v2", params=params, content=archive.getvalue()).raise_for_status()
        return blob
