"""Local folders and a bucket, and a job that reports which of their files reached its node."""

import subprocess

# By git's rules, each of these is tracked. By rsync's reading of the same .gitignore, only `main.py` is left.
_GITIGNORE = "*.csv\n!labels.csv\nout/*\n*.ckpt\n"
_TRACKED = [".gitignore", "base.ckpt", "labels.csv", "lib/out/writer.py", "main.py"]
_IGNORED = ["dump.csv", "out/report.txt"]

EXPECTED = {
    "sky_workdir": _TRACKED,
    "repository": _TRACKED,
    "skyignored": [".gitignore", "dump.csv", "keep.tmp", "main.py"],  # A .skyignore takes the place of git's rules.
    "single": ["settings.ini"],
    "bucket": ["part/two.txt", "top.txt"],
}
_REPORT = f"""python3 - <<'END'
import json, pathlib
def names(folder):
    files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return sorted(str(file) for file in files if file.parts[0] not in (".git", ".skyignore", ".airflow-sky-uploads"))
print("::sky-result::" + json.dumps(dict((name, names(pathlib.Path.home() / name)) for name in {list(EXPECTED)})))
END"""


def options(case, has_buckets=True):
    """Make the files, and return the arguments of an operator whose result should be `EXPECTED`."""
    for name in ("work", "repository"):
        _write(case.folder / name, dict.fromkeys(_TRACKED + _IGNORED, name) | {".gitignore": _GITIGNORE})
        for command in (["init", "--quiet"], ["add", "--all"], ["add", "--force", "base.ckpt"]):
            subprocess.run(["git", *command], cwd=case.folder / name, check=True)
    rules = {".gitignore": _GITIGNORE, ".skyignore": "*.tmp\n!keep.tmp\n"}
    names = ["main.py", "dump.csv", "scratch.tmp", ".hidden.tmp", "keep.tmp"]
    _write(case.folder / "skyignored", dict.fromkeys(names, "text") | rules)
    _write(case.folder, {"settings.ini": "text"})
    mounts = {
        "~/repository": "repository",
        "~/skyignored": "skyignored",
        "~/single/settings.ini": "settings.ini",
    }
    if has_buckets:
        source = case.rig.bucket(case.name, dict.fromkeys(EXPECTED["bucket"], "text"))
        mounts["~/bucket"] = {"source": source, "mode": "COPY"}
    return {"spec": {"workdir": "work", "file_mounts": mounts, "run": _REPORT}, "base_dir": case.folder}


def _write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
