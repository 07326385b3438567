"""A database for one test run: on the server that AIRFLOW_SKY_TEST_POSTGRES names, or on one started here."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg2

from tests.support.waiting import free_port


@contextmanager
def database():
    with _server() as url:
        name = f"airflow_sky_{uuid.uuid4().hex[:8]}"
        query(url, f"CREATE DATABASE {name}")
        try:
            yield urlsplit(url)._replace(path=f"/{name}").geturl()
        finally:
            query(url, f"DROP DATABASE {name} WITH (FORCE)")


def copy_of(source, target):
    """Fill one database from a dump of another."""
    programs = _programs()
    dump = subprocess.run([programs / "pg_dump", source], check=True, capture_output=True).stdout
    restore = [programs / "psql", "--quiet", "--set=ON_ERROR_STOP=1", target]
    subprocess.run(restore, input=dump, check=True, stdout=subprocess.DEVNULL)


def query(url, statement, *values):
    with closing(psycopg2.connect(url)) as connection:
        connection.autocommit = True
        cursor = connection.cursor()
        cursor.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else None


def _programs():
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True), shutil.which("initdb")]
    assert found[0], "PostgreSQL is not installed: run `make programs`, or set AIRFLOW_SKY_TEST_POSTGRES to a URL"
    return Path(found[0]).parent


@contextmanager
def _server():
    if url := os.environ.get("AIRFLOW_SKY_TEST_POSTGRES"):
        yield url
        return
    programs, port, password = _programs(), free_port(), uuid.uuid4().hex
    with tempfile.TemporaryDirectory(prefix="airflow-sky-pg-") as folder:
        user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        Path(folder, "password").write_text(password)
        run("initdb", "-U", "airflow", "-A", "password", "--pwfile=password", "-E", "UTF8", "--no-sync")
        settings = f"-p {port} -h 127.0.0.1 -k '' -c fsync=off -c max_connections=200"
        run("pg_ctl", "start", "-w", "-l", f"{folder}/log", "-o", settings)
        try:
            yield f"postgresql://airflow:{password}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")
