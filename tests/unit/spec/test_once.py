"""Several starts of one managed job on a machine, in the shell that SkyPilot uses."""

import contextlib
import signal
import subprocess
import uuid

import psutil
import pytest

from airflow_sky.spec.once import END_MARK, once
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(120)
WAITS = "echo ran >> ~/runs; echo began; until [ -e ~/go ]; do sleep 0.02; done\n"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(run, launch="launch", job="7-0", **env):
        (script := tmp_path / uuid.uuid4().hex).write_text(f"sleep() {{ command sleep 0.02; }}\n{once(run, launch)}")
        env = {"SKYPILOT_TASK_ID": f"sky-managed-{script.name}_a_name_{job}", "SKYPILOT_NUM_NODES": "1"} | env
        env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "SKYPILOT_NODE_RANK": "0"} | env
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        started.append(subprocess.Popen(["bash", "--norc", "-i", script], env=env, start_new_session=True, **streams))
        return started[-1]

    yield start
    for copy in started:
        if copy.poll() is None:
            stop(copy, signal.SIGKILL)
        copy.stdout.close()
        copy.wait()


def stop(copy, number=signal.SIGTERM):
    """SkyPilot signals each process, since an interactive shell gives each command a group of its own."""
    for process in [top := psutil.Process(copy.pid), *top.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def ended(copy):
    lines = [line for line in copy.stdout.read().splitlines() if not line.startswith("airflow-sky: ")]
    return copy.wait(), lines


def began(copy):
    assert "began\n" in iter(copy.stdout.readline, "")
    return copy


def runs(home):
    return len((home / "runs").read_text().split())


@pytest.mark.parametrize(("end", "code"), [("", 0), ("exec sh -c 'exit 200'", 200), ("set -e; false; :", 1)])
def test_copies_that_meet_run_once_and_all_end_alike(start, tmp_path, end, code):
    copies = [start(f"{WAITS}echo ::sky-result::1 >&2; {end}") for _ in range(4)]
    for copy in copies:
        began(copy)
    (tmp_path / "go").touch()
    assert ([ended(copy) for copy in copies], runs(tmp_path)) == ([(code, ["::sky-result::1"])] * 4, 1)


@pytest.mark.parametrize(
    ("code", "second", "count"),
    [
        (0, {}, 1),
        (3, {}, 2),  # SkyPilot restarts a job for its exit code
        (0, {"SKYPILOT_NUM_NODES": "2"}, 2),  # or for another node's
        (0, {"job": "8-0"}, 2),
        (0, {"job": "7-1"}, 2),
        (0, {"launch": "another"}, 2),
        (0, {"SKYPILOT_NODE_RANK": "1"}, 2),
        (0, {"HOSTNAME": "another"}, 2),
    ],
)
def test_a_later_start_is_spared_only_if_that_very_job_has_succeeded(start, tmp_path, code, second, count):
    run = f"echo ran >> ~/runs; echo said; exit {code}"
    assert [ended(start(run)), ended(start(run, **second)), runs(tmp_path)] == [(code, ["said"])] * 2 + [count]


@pytest.mark.parametrize("cancelled", [0, 1])
def test_a_cancel_of_either_copy_ends_both(start, tmp_path, cancelled):
    copies = [began(start("echo ran >> ~/runs; sh -c 'echo began; exec sleep 600'")) for _ in range(2)]
    stop(copies[cancelled])
    assert (0 in [ended(copy)[0] for copy in copies], runs(tmp_path)) == (False, 1)


def test_a_cancel_is_passed_on_although_ray_has_already_closed_the_log(start):
    first, second = (began(start(f"(while :; do echo more; sleep; done) & {WAITS}")) for _ in range(2))
    second.stdout.close()
    shell = psutil.Process(second.pid)
    wait_for(lambda: "tail" not in str(shell.children(recursive=True)), "the second copy to stop showing the log", 30)
    stop(second)
    assert first.wait(30) != 0


def test_a_recovery_waits_for_the_stopped_copy_and_does_not_take_its_word(start, tmp_path):
    run = f"trap 'echo stopping' TERM; {WAITS}echo done >> ~/runs"
    first = began(start(run))
    stop(first)
    wait_for(lambda: list(tmp_path.glob(".airflow-sky/starts/*.stopped")), "the stop to be noted", 30)
    second = start(run)
    wait_for(lambda: " -> FLOCK" in open("/proc/locks").read(), "the recovery to wait", 30)  # noqa: SIM115
    (tmp_path / "go").touch()
    assert ("stopping" in ended(first)[1], ended(second)) == (True, (0, ["began"]))
    assert (tmp_path / "runs").read_text().split() == ["ran", "done", "ran", "done"]


END = "airflow-sky: end of output (launch launch, job 7-0, rank 0 of 1)"


@pytest.mark.parametrize(
    ("run", "before"),
    [
        ("true", ""),
        ("echo a; exit 3", "a\n"),
        ("printf a", "a\n"),
        ("rm ~/.airflow-sky/starts/*; printf a", "a\n"),
        (r"printf 'a\0'", "a\0\n"),
        ("(command sleep 0.3; echo late) &", "late\n"),
    ],
)
def test_the_end_mark_is_the_last_line_and_a_line_of_its_own(start, run, before):
    assert start(run).stdout.read() == f"{before}{END}\n"
    assert END_MARK.fullmatch(END).groups() == ("launch", "7-0", "0", "1")


def test_each_copy_shows_the_end_mark_unless_the_job_is_stopped(start, tmp_path):
    stopped = began(start("sh -c 'echo began; exec sleep 600'", launch="another"))
    stop(stopped)
    assert "end of output" not in stopped.stdout.read()
    copies = [began(start(WAITS)) for _ in range(2)]
    (tmp_path / "go").touch()
    assert [copy.stdout.read() for copy in copies] == [f"{END}\n"] * 2


def test_a_killed_copy_is_no_success(start):
    first, second = (began(start(WAITS)) for _ in range(2))
    stop(first, signal.SIGKILL)
    assert ended(second) == (1, [])


@pytest.mark.parametrize(
    "run",
    [
        "cat <<END_OF_FILE\n(!! \\\\ '\nEND_OF_FILE\nexit 4",
        'alias say=echo\nsay $# "é" $?; read line; echo $?',
        "nohup sh -c 'sleep 1' > /dev/null 2>&1 &\nls /proc/self/fd",
        "cat <<EOF\nnever closed",
    ],
)
def test_a_script_does_what_it_does_without_the_guard(start, tmp_path, run):
    (tmp_path / "plain").write_text(run + "\n")
    options = {"stdin": subprocess.DEVNULL, "text": True, "capture_output": True, "env": {"PATH": "/usr/bin:/bin"}}
    plain = subprocess.run(["bash", "--norc", "-i", tmp_path / "plain"], start_new_session=True, **options)
    code, lines = ended(start(run))
    assert (code, [it for it in lines if "bash" not in it]) == (plain.returncode, plain.stdout.splitlines())


def test_a_script_may_end_its_own_process_group(start, tmp_path):
    copy = began(start(f"trap 'kill 0' EXIT; {WAITS}echo a"))
    (tmp_path / "go").touch()
    assert ended(copy) == (0, ["a"])


def test_a_machine_that_cannot_lock_still_runs_the_job(start, tmp_path):
    (tmp_path / ".airflow-sky").touch()
    assert ended(start("echo said; exit 5")) == (5, ["said"])
