"""Which data files go with a function, and what happens to code that reads one which does not."""

import os
import subprocess
import zipfile

import pytest

from airflow_sky.compat import mask_secret
from airflow_sky.errors import SkyConfigError, SkyJobFailedError
from airflow_sky.functions.folders import CodeFolders
from tests.support.functions import conclude

READER = """
    from pathlib import Path
    def read(name):
        path = Path(__file__).parent / name
        return path.read_text() if path.exists() else "default"
"""
KEY = f"-----BEGIN {'PRIVATE'} KEY-----\n{'A' * 64}"
NOT_SENT = "which was not sent to its job"


def reading(parse, name, files, module="corp.vision.split", options=""):
    """A task that reads a file beside a module, by a name that only its argument shows."""
    source = f"\nfrom {module} import read\n@task.sky({options})\ndef job(name): return read(name)"
    return parse(source, call=f"job({name!r})", files={f"{module.replace('.', '/')}.py": READER, **files})


@pytest.mark.parametrize("files", [{}, {"corp/__init__.py": "", "corp/vision/__init__.py": ""}])
def test_a_packages_small_files_go_with_it(node, parse, files):
    source = """
        from importlib.resources import files
        from corp.vision.split import read
        @task.sky
        def job(): return [read("a.json"), read("more/b.txt"), read("absent"), (files("corp.sql") / "c").read_text()]
    """
    files |= {"corp/vision/a.json": "4", "corp/vision/more/b.txt": "5", "corp/sql/c": "6", "corp/sql/__init__.py": ""}
    assert node.run(parse(source, files=files | {"corp/vision/split.py": READER})) == ["4", "5", "default", "6"]


def test_they_count_in_the_parts(node, parse):
    first, second = (node.plan(reading(parse, "a", {"corp/vision/a": it})).spec.function.parts for it in "12")
    assert [name for name in first if first[name] != second[name]] == ["file corp/vision/a"]


def test_what_is_private_or_too_large_stays(node, parse, dags):
    mask_secret("planted-in-a-file")
    private = {".hidden": "", ".cache/a": "", "split.pyc": "", "__pycache__/a.nbi": "", "large": "x" * 100_001}
    private |= {"key.yaml": KEY, "store.p12": "", "prod.env": "", "credentials.json": "", "db": "planted-in-a-file"}
    private |= {"a.tmp": "", "out/a": "", "by_git": "", ".gitignore": "out/", "other/b.py": "", "other/its_data": ""}
    files = {f"corp/vision/{name}": text for name, text in {**private, "sent": ""}.items()}
    task = reading(parse, "a", files | {".skyignore": "*.tmp", "../outside": "", "../.gitignore": "by_git"})
    (dags / "corp/vision/link").symlink_to(dags / "../outside")

    def sent():
        return {name.rpartition("/")[2] for name in node.plan(task).spec.function.parts if name.startswith("file ")}

    assert sent() == {"split.py", "sent", "by_git"}
    (dags / ".skyignore").rename(dags / "corp/.skyignore")
    subprocess.run(["git", "init", "-q", dags.parent], check=True)
    assert sent() == {"split.py", "sent"}


def test_a_packages_logins_and_logs_stay_and_its_settings_go(node, parse):
    private = {
        "database.ini": "[db]\npassword=planted",
        "db.yaml": "url: postgresql://user:planted@db/main",
        "kaggle.json": '{"username": "a", "key": "0123456789abcdef0123"}',
        "settings.py.bak": "API_KEY = 'planted-0123456789'",
        **dict.fromkeys(["secrets/db.yaml", "token", "credentials", "app.log", "app.log.1"], "planted"),
    }
    public = {
        "a.yaml": "password: ${DB_PASS}\napi_key: null\npassword:\nkey: customer_account_number\nin: s3://conn@bucket",
        "b.sql": "select 1 from users where password = :password",
        "tokenizer.json": '{"pad_token": "<pad>", "max_token": 512, "password": null}',
    }
    task = reading(parse, "a", {f"corp/vision/{name}": text for name, text in (private | public).items()})
    sent = {name.rpartition("/")[2] for name in node.plan(task).spec.function.parts if name.startswith("file ")}
    assert sent == {"split.py", *public}


def test_of_too_many_files_those_that_the_code_names_go_first(node, parse):
    files = {f"corp/{at}.txt": "x" * 99_000 for at in range(9)} | {"corp/named": "x" * 100_000, "corp/a.py": READER}
    task = parse("\nfrom corp.a import read\n@task.sky\ndef job(): return read('named')", files=files)
    sent = [name[10:] for name in node.plan(task).spec.function.parts if name.startswith("file ")]
    assert sent == ["a.py", "0.txt", "1.txt", "2.txt", "3.txt", "named"]


@pytest.mark.parametrize(
    ("module", "name", "path"),
    [("corp.split", "large", "corp/large"), ("split", "conf/a", "conf/a"), ("corp.split", "../.a", ".a")],
)
def test_a_file_that_stays_fails_the_job_that_reads_it(node, parse, module, name, path):
    files = {path: "x" * 100_001}
    with pytest.raises(SkyJobFailedError, match=f"reads .*/dags/{path}, {NOT_SENT}"):
        node.run(reading(parse, name, files, module))
    assert len(node.run(reading(parse, name, files, module, f"include=[{path!r}]"))) == 100_001


@pytest.mark.parametrize(
    "body",
    [
        "try: return DATA.read_text()\n except Exception: return 'default'",
        "print(file=open(DATA, 'a'), flush=True); return DATA.read_text()",
        "return subprocess.run(['cat', DATA], capture_output=True).stdout",
        "return open(path).read() if os.path.exists(path) else 'default'",
        "try: return importlib.import_module('plug' + 'in').__name__\n except ImportError: return 'default'",
    ],
)
def test_no_way_of_reading_it_goes_unnoticed(node, parse, dags, body):
    top = "import importlib, os, pathlib, subprocess\nDATA = pathlib.Path(__file__).parent / 'a.csv'"
    task = parse(f"\n{top}\n@task.sky\ndef job(path):\n {body}", call="job(DATA)", files={"a.csv": "", "plugin.py": ""})
    run = node.start(task)
    (dags / "a.csv").unlink()  # the job's machine does not have it
    with pytest.raises(SkyJobFailedError, match=NOT_SENT):
        conclude(task, run())
    assert "a.csv is not sent, so the job fails if it reads it" in node.log.text


def test_a_path_that_is_passed_on_written_to_or_on_the_machine_is_no_obstacle(node, parse, dags):
    source = """
        import pathlib
        OLD, OUT = (pathlib.Path(__file__).with_name(it) for it in ("a.csv", "out.txt"))
        @task.sky
        def job(mounted):
            OUT.write_text("new")
            print("a line", file=OLD.open("a"))
            return [str(OLD), OUT.read_text(), mounted.read_text()]
    """
    task = parse(source, call="job(OUT)", files={"a.csv": "", "out.txt": "old"})
    task.op_args = [dags / "out.txt"]
    assert node.run(task) == [f"{dags}/a.csv", "new", "old"]


def test_a_module_that_only_an_annotation_names_needs_no_data(node, parse):
    module = "with open(__file__.replace('.py', '.txt')) as file:\n class Kind: TEXT = file.read()"
    source = "\nfrom kinds import Kind\n@task.sky\ndef job(kind: Kind = None): return 1"
    assert node.run(parse(source, files={"kinds.py": module, "kinds.txt": ""})) == 1


def test_a_folder_with_too_many_files_to_list(node, parse, monkeypatch):
    monkeypatch.setattr("airflow_sky.functions.data._MOST_LISTED", 10)
    files = {f"images/{at}": "" for at in range(20)}
    source = "\nimport os\n@task.sky\ndef job(name): return os.listdir(os.path.dirname(__file__) + {})"
    with pytest.raises(SkyConfigError, match="Add 'images' to `include`"):
        node.plan(parse(source.format("'/images'"), call="job('')", files=files))
    with pytest.raises(SkyJobFailedError, match=NOT_SENT):
        node.run(parse(source.format("name"), call="job('/images')", files=files))


def deep(folder, depth):
    for _ in range(depth):
        (folder := folder / "d").mkdir()
    (folder / "a").touch()


@pytest.mark.parametrize(
    ("pattern", "make", "cause"),
    [
        ("data", lambda data: (data / os.fsdecode(b"caf\xe9")).touch(), r"caf\\udce9.*its name is not UTF-8"),
        ("x" * 300, lambda data: None, "cannot be read: File name too long"),
        ("data/*.txt", lambda data: deep(data, 120), "it is over 100 folders deep"),
        ("a\0b", lambda data: None, "include has 'a.x00b'"),
    ],
)
def test_include_names_what_it_cannot_send(node, parse, dags, pattern, make, cause):
    (dags / "data").mkdir()
    make(dags / "data")
    with pytest.raises(SkyConfigError, match=cause):
        node.plan(parse(f"\n@task.sky(include=[{pattern!r}])\ndef job(): pass"))


def test_include_names_a_long_name_in_a_zip(tmp_path):
    with zipfile.ZipFile(path := str(tmp_path / "dag.zip"), "w") as archive:
        archive.writestr(f"data/{'x' * 300}", "")
    with pytest.raises(SkyConfigError, match="over 255 bytes long"):
        CodeFolders([path]).included(["data"], path)


def test_odd_names_and_loops_in_a_package_are_no_obstacle(node, parse, dags):
    task = reading(parse, "a", {"corp/vision/a": "4", "data/b": ""}, options="include=['data']")
    (dags / "corp" / os.fsdecode(b"caf\xe9")).touch()
    deep(dags / "corp", 120)
    for link in ("corp/vision/up", "corp/vision/again", "data/up", "data/again"):
        (dags / link).symlink_to(".")
    assert node.run(task) == "4"
    sent = [name for name in node.plan(task).spec.function.parts if name.startswith("file ")]
    assert sent == ["file data/b", "file corp/vision/split.py", "file corp/vision/a"]
