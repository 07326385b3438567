"""A job whose answer shows everything that it is made of, and a seeded history of edits to all of that."""

import json
import random
import subprocess
import uuid
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG

from airflow_sky.errors import SkyJobFailedError
from airflow_sky.operators import SkyJobOperator
from tests.support import tasks
from tests.support.tasks import execute
from tests.support.virtual_time import Recorder

# The first stage has the upload and the second the git workdir. An image's content is the file that its registry has.
REPORT = """\
import glob, json, os, sys
import helper
names = ["~/mounted", "~/bucket/*", "~/in/*", "~/installed", "more/*", os.environ["IMAGE"]]
paths = [it for name in names for it in glob.glob(os.path.expanduser(name)) if os.path.isfile(it)]
files = {os.path.basename(it): open(it).read() for it in paths}
run = os.environ.get(%r)
answer = [sys.argv[1], helper.VALUE, files, os.environ["MODEL"], os.environ["KEY"].partition(":")[0], run]
print("::sky-result::" + json.dumps(answer, sort_keys=True))
"""
OF_GIT = 'echo "::sky-result::\\"$(cat version)\\""'
CHANGES = (
    *("run", "setup", "env", "upload", "more files", "local mount", "branch", "tag", "bucket", "image", "input"),
    *("secret", "deployment", "ranks", "run variable", "fallback"),
)
NO_CHANGES = ("nothing", "bytecode", "rotation", "commit elsewhere")


class History:
    """`bucket` is an S3 store, and `mirror` the folder in which the job's node sees it."""

    def __init__(self, folder, monkeypatch, registry_host, bucket, mirror):
        self.folder, self.patch, self.host, self.bucket, self.mirror = (
            folder,
            monkeypatch,
            registry_host,
            bucket,
            mirror,
        )
        self.values, self.log = dict.fromkeys(CHANGES, 0), Recorder()
        redirect = {"COUNT": "1", "KEY_0": f"url.{folder}/repo.insteadOf", "VALUE_0": "https://127.0.0.1:1/repo.git"}
        self.git_envs = {f"GIT_CONFIG_{name}": value for name, value in redirect.items()}
        for name, value in (self.git_envs | bucket.env | {"AWS_ENDPOINT_URL": bucket.endpoint}).items():
            monkeypatch.setenv(name, value)
        (folder / "repo").mkdir()
        self.git("init", "-q", "-b", "main")
        for edit in ("upload", "local mount", "branch", "tag", "bucket", "image", "input", "run variable", "rotation"):
            self.edit(edit, 0)

    def check(self, seed, edits=(*CHANGES, *NO_CHANGES), more=0):
        """Make each edit, and `more` at random. After each, the cache gives what a job gives, and hits if it must."""
        chance = random.Random(seed)
        self.answer(cache="v1")
        for edit in chance.sample(edits, len(edits)) + chance.choices(edits, k=more):
            before = self.values.get(edit)
            self.edit(edit, None if edit in NO_CHANGES else chance.choice([it for it in range(3) if it != before]))
            self.log.lines.clear()
            cached, plain = self.answer(cache="v1"), self.answer()
            assert cached["results"] == plain["results"], f"after an edit of {edit}:\n{self.log.text}"
            if edit == "fallback":  # the larger model fits again, and the smaller one's answer must not stand for it
                (self.folder / "full").unlink()
                assert '"small"' in json.dumps(cached["results"])
                assert '"small"' not in json.dumps(self.answer(cache="v1")["results"])
            if self.values["run variable"] != 1:
                again = cached if edit in NO_CHANGES else self.answer(cache="v1")
                assert again["cached"], f"after an edit of {edit}:\n{self.log.text}"

    def answer(self, **options):
        """Run the task, with a retry if its job fails. Both runs after an edit have the same run id."""
        where = {"run_id": self.run_id, "max_tries": 1}
        self.patch.setattr(tasks, "STARTED", tasks.STARTED + timedelta(hours=1))  # another run under that id
        try:
            return execute(self.task(**options), **where)
        except SkyJobFailedError:
            if not (self.folder / "full").exists():
                raise
            return execute(self.task(**options), **where, try_number=2)

    def task(self, **options):
        now = self.values
        fits = f'[ "$MODEL" = small -o ! -e {self.folder}/full ] || exit 137'
        first = {
            "workdir": "code",
            "file_mounts": {"~/mounted": "mounted", "~/bucket": f"{self.bucket.url}/data"},
            "resources": {"image_id": f"docker:{self.host}/train:latest"},
            "setup": f"echo {now['setup']} > ~/installed",
            "run": f"{fits}; python3 report.py {now['run']}",
        }
        second = {"workdir": {"url": "https://127.0.0.1:1/repo", "ref": "release" if now["tag"] else "main"}}
        envs = {"MODEL": f"{now['env']} {now['fallback']}", "IMAGE": f"{self.folder}/images/train/latest"}
        task = SkyJobOperator(
            **{"task_id": "task", "dag": DAG("dag"), "retries": 1, "poll_interval": 1, "base_dir": self.folder},
            spec=[{"name": "report"} | first, {"name": "git", "run": OF_GIT} | second],
            envs=envs | self.git_envs,
            secrets={"KEY": f"{{{{ var.value.key{now['secret']} }}}}"},
            inputs={"~/in": f"file://{self.folder}/input"},
            num_jobs=now["ranks"] or None,
            fallbacks=[{"on": 137, "envs": {"MODEL": "small"}}],
            **options,
        )
        return self.log(task)

    def edit(self, name, value):
        """Values come back, so that an old entry gets its chance."""
        self.run_id = uuid.uuid4().hex
        self.values |= {name: value} if name in CHANGES else {}
        files = {
            "upload": "code/helper.py",
            "local mount": "mounted",
            "image": "images/train/latest",
            "input": "input/a",
        }
        if name in files:
            self.write(files[name], f"VALUE = {value}")
        elif name == "more files":
            for old in self.folder.glob("code/more/*"):
                old.unlink()
            self.write(f"code/more/{value}", "")
        elif name == "run variable":  # none, one that differs in each run, or one that does not
            self.write("code/report.py", REPORT % ("NONE", "AIRFLOW_CTX_DAG_RUN_ID", "AIRFLOW_CTX_TASK_ID")[value])
        elif name == "bytecode":
            self.write(f"code/__pycache__/other.{self.run_id}.pyc", "")
            self.write(f"input/__pycache__/other.{self.run_id}.pyc", "")
        elif name == "bucket":
            self.bucket.put(f"{self.bucket.url}/data/b", str(value).encode())
            self.write(self.mirror / "data/b", str(value))
        elif name == "fallback":
            self.values[name] = self.run_id  # a model that has never run
            self.write("full", "")
        elif name in ("branch", "tag", "commit elsewhere"):
            self.commit(name)
        elif name in ("deployment", "rotation"):  # a deployment has its own values behind the same references
            self.patch.setenv("AIRFLOW__SKYPILOT__DEPLOYMENT", deployment := f"d{self.values['deployment']}")
            for key in range(3):
                self.patch.setenv(f"AIRFLOW_VAR_KEY{key}", f"{deployment} {key}:{uuid.uuid4()}")

    def commit(self, name):
        self.git("checkout", "-q", "-B", {"branch": "main"}.get(name, "other"))
        self.write("repo/version", self.run_id)
        self.git("add", ".")
        self.git("commit", "-qm", name)
        if name == "tag":
            self.git("tag", "-f", "-am", "annotated", "release")

    def git(self, *arguments):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-C", self.folder / "repo", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def write(self, name, text):
        (path := Path(self.folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
