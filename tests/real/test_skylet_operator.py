"""SkyletJobOperator on a real cluster: directly, through faults, and through SSH."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_sky.errors import SkyAuthError, SkyJobFailedError
from airflow_sky.hooks import SkyletHook
from airflow_sky.operators import SkyCancelOperator, SkyletJobOperator
from tests.support.grpc_proxy import Call
from tests.support.sshd import Sshd
from tests.support.tasks import execute
from tests.support.waiting import free_port, wait_for


def command(text, **options):
    return SkyletJobOperator(task_id="task", command=text, **{"poll_interval": 0.2, **options})


def output(logged):
    return [line.partition(") ")[2] for line in logged.text.split("\n") if line.startswith("(dag-task-")]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_text_arrives_as_typed(skylet, tmp_path, logged):
    envs = {"A": 'it\'s "x" $(id) `id` \\n ${#a}', "B": "two\r\nlines\n", "C": "héllo 世界 🚀", "D": "", "E": 7}
    text = "'''\"\"\" $HOME \\ ${#a[@]} é\r\n\t{}"
    dump = f"import json, os; json.dump(dict(os.environ), open('{tmp_path}/envs', 'w'))"
    task = command(
        f"python -c \"{dump}\"\ncat > {tmp_path}/text <<'END'\n{text}\nEND\necho $C; printf '\\xff end'", envs=envs
    )
    task.render_template_fields({})
    result = execute(logged(task))
    assert (
        json.loads((tmp_path / "envs").read_text()).items() >= {key: str(value) for key, value in envs.items()}.items()
    )
    assert (tmp_path / "text").read_bytes().decode() == text + "\n"
    assert (result["status"], result["exit_codes"], result["url"]) == ("SUCCEEDED", [0], None)
    assert output(logged) == ["héllo 世界 🚀", "\ufffd end"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"text": " "}, "command must be"),
        ({"text": "a\0b"}, "holds a NUL"),
        ({"text": "#" * 5_000_000}, "a skylet accepts"),
        ({"text": "true", "envs": {"A B": "c"}}, "cannot name an environment variable"),
        ({"text": "true", "envs": {"A": None}}, "Env A is None"),
        ({"text": "true", "sky_conn_id": "skypilot_default"}, "needs one of type `skylet`"),
    ],
)
def test_bad_input_is_named_and_sends_nothing(skylet, options, cause):
    with pytest.raises(AirflowFailException, match=cause):
        execute(command(**options))
    assert skylet.seen == []


def test_live_lines_come_once_and_in_order_through_bursts_and_faults(skylet, tmp_path, logged):
    wait = f"until [ -e {tmp_path}/%s ]; do sleep 0.1; done"
    task = logged(command(f"seq 1 10; {wait % 'a'}; seq 11 5000; {wait % 'b'}; echo 5001; exit 101"))
    with ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(execute, task)
            wait_for(lambda: len(output(logged)) == 10, "the first lines", 60)
            skylet.on("TailLogs", Call.fail, times=1)
            (tmp_path / "a").touch()
            wait_for(lambda: len(output(logged)) >= 5000, "the burst", 60)
        finally:
            (tmp_path / "a").touch()
            (tmp_path / "b").touch()
    with pytest.raises(SkyJobFailedError, match=r"(?s)FAILED with exit code 101.*Last log lines.*\) 5001"):
        running.result()
    assert output(logged) == [str(number) for number in range(1, 5002)]


def test_an_old_skylet_gives_the_exit_code_in_the_log(skylet):
    skylet.on("GetJobExitCodes", lambda call: call.fail("UNIMPLEMENTED"))
    with pytest.raises(AirflowSkipException, match=r"\[99\]"):
        execute(command("exit 99", skip_on_exit_code=99, logs="off"))


def test_a_lost_reply_and_a_retry_run_nothing_twice(skylet, tmp_path):
    skylet.on("QueueJob", Call.lose_reply, times=1)
    results = [
        execute(command(f"echo ran >> {tmp_path}/runs"), run_id="lost", try_number=n, max_tries=1) for n in (1, 2)
    ]
    assert results[0]["job_id"] == results[1]["job_id"]
    assert ((tmp_path / "runs").read_text(), skylet.count("QueueJob")) == ("ran\n", 1)


@pytest.mark.full
def test_a_job_that_is_queued_after_it_was_replaced_does_not_run(skylet, tmp_path):
    skylet.on("QueueJob", Call.fail, times=1)
    job = execute(command(f"echo ran >> {tmp_path}/runs"))["job_id"]
    next(call for call in skylet.seen if call.route == "QueueJob").deliver()
    hook = SkyletHook()
    wait_for(lambda: hook.get_job_status([job - 1]) == {job - 1: "FAILED_DRIVER"}, "the late job to give up", 60)
    assert "It has not run" in "".join(hook.tail_logs(job - 1))
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.mark.parametrize("end", ["cancel", "driver killed", "command ends"])
def test_no_process_outlives_the_job(skylet, tmp_path, end):
    rest = "true" if end == "command ends" else "wait"
    script = f"sleep 300 & echo $! $PPID > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/pids; {rest}"
    job = execute(command(script, wait_for_completion=False))
    wait_for((tmp_path / "pids").exists, "the command to start", 60)
    child, driver = map(int, (tmp_path / "pids").read_text().split())
    if end == "cancel":
        assert execute(SkyCancelOperator(task_id="c", job_id=job, sky_conn_id="skylet_default")) == [job["job_id"]]
    elif end == "driver killed":
        psutil.Process(driver).kill()
    wait_for(lambda: not is_running(child) and not is_running(driver), "the processes to end", 30)
    SkyletHook().update_status()
    expected = {"cancel": "CANCELLED", "driver killed": "FAILED_DRIVER", "command ends": "SUCCEEDED"}[end]
    assert SkyletHook().get_job_status(job["job_ids"]) == {job["job_id"]: expected}


@pytest.fixture
def sshd(tmp_path, warm_cluster, connect):
    sshd = Sshd(tmp_path)
    connect("ssh", **sshd.connection())
    connect("tunnel", conn_type="skylet", port=int(warm_cluster.partition(":")[2]), extra={"ssh_conn_id": "ssh"})
    yield sshd
    sshd.stop()


def test_a_tunnel_is_reopened_when_it_drops(sshd, tmp_path, logged):
    script = f"echo before; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo after"
    with ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(execute, logged(command(script, sky_conn_id="tunnel")))
            wait_for(lambda: output(logged), "the first line", 60)
            sshd.stop()
            wait_for(lambda: "SSH connection 'ssh' failed" in logged.text, "the drop to be noticed", 60)
            sshd.start()
        finally:
            (tmp_path / "go").touch()
    assert (running.result()["status"], output(logged), sshd.logins) == ("SUCCEEDED", ["before", "after"], 2)
    wait_for(lambda: "skylet-tunnel" not in [thread.name for thread in threading.enumerate()], "its threads", 10)


def test_a_tunnel_that_cannot_work_says_why(sshd, connect):
    for wrong in ({"key": "stranger"}, {"host_key": "stranger"}):
        connect("ssh", **sshd.connection(**wrong))
        with pytest.raises(SkyAuthError, match="SSH connection 'ssh' could not log in"):
            SkyletHook("tunnel").get_version()
    connect("ssh", **sshd.connection())
    connect("tunnel", conn_type="skylet", port=free_port(), extra={"ssh_conn_id": "ssh"})
    assert "the SSH server could not reach it" in SkyletHook("tunnel").test_connection()[1]
    connect("tunnel", conn_type="skylet", extra={"ssh_conn_id": "absent"})
    assert "SSH connection 'absent' cannot be used" in SkyletHook("tunnel").test_connection()[1]
