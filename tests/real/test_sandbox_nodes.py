"""Jobs on several nodes, seen through SkyPilot's own REST API."""

import re

import psutil
import pytest
import yaml

from tests.support.waiting import wait_for

IP = r"127\.0\.\d+\.\d+"


def lines(log):
    """Each line of the job's own, as its prefix with N for the process id, and its text."""
    found = re.findall(r"\x1b\[36m\((.*?)\)\x1b\[0m (.*)", log)
    return sorted((re.sub(r"pid=\d+", "pid=N", prefix), text) for prefix, text in found)


def sleeper(folder):
    return f"echo $$ > {folder}/$SKYPILOT_NODE_RANK; exec sleep 300"


def sleepers(folder, count):
    """The processes of `sleeper`, once that many run. Their files are removed, for the next ones."""
    files = [folder / str(rank) for rank in range(count)]
    wait_for(lambda: all(file.exists() and file.read_text() for file in files), "every rank to start")
    processes = [psutil.Process(int(file.read_text())) for file in files]
    for file in files:
        file.unlink()
    return processes


def wait_until_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, processes)), "the processes to end", 60)


def run_on(raw, cluster, path, task, **body):
    job = raw.call(path, task=yaml.safe_dump(task), cluster_name=cluster, **body)["job_id"]
    return raw.send("/logs", cluster_name=cluster, job_id=job, follow=True, tail=0).text


def status_of(raw, cluster):
    rows = raw.call("/status", cluster_names=[cluster], refresh="FORCE", include_credentials=False)
    return rows[0]["status"] if rows else None


def test_each_node_has_its_own_files_and_variables_and_one_failure_ends_all(raw, tmp_path):
    setup = """
        echo $SKYPILOT_SETUP_NODE_RANK of $SKYPILOT_NUM_NODES, $SKYPILOT_SETUP_NUM_GPUS_PER_NODE, \\
            $SKYPILOT_SETUP_NODE_IPS
        echo set-up-$SKYPILOT_SETUP_NODE_RANK >> ~/mine
    """
    run = f"""
        echo $SKYPILOT_NODE_RANK of $SKYPILOT_NUM_NODES, $SKYPILOT_NUM_GPUS_PER_NODE, \\
            $(echo "$SKYPILOT_NODE_IPS" | paste -sd+) $(cat ~/mine code ~/conf)
        if [ $SKYPILOT_NODE_RANK = 0 ]; then setsid sh -c 'echo $$ > {tmp_path}/pid; exec sleep 300' & wait; fi
        until [ -s {tmp_path}/pid ]; do sleep 0.1; done
        exit 7
    """
    task = {
        "name": "pair",
        "num_nodes": 2,
        "resources": {"accelerators": "H100:8"},
        "workdir": "/project",
        "file_mounts": {"~/conf": "/conf"},
        "file_mounts_mapping": {"/project": "w", "/conf": "m/0"},
        "setup": setup,
        "run": run,
    }
    job = raw.launch(task, file_mounts_blob_id=raw.upload({"w/code": "workdir\n", "m/0": "mount\n"}))
    [row] = raw.wait(job)
    log = raw.log(job)
    head, worker = re.search(rf"({IP})\+({IP})", log).groups()
    assert head != worker
    assert lines(log) == [
        ("head, rank=0, pid=N", f"0 of 2, 8, {head}+{worker} set-up-0 workdir mount"),
        ("setup pid=N", f"0 of 2, 8, {head} {worker}"),
        (f"setup pid=N, ip={worker}", f"1 of 2, 8, {head} {worker}"),
        (f"worker1, rank=1, pid=N, ip={worker}", f"1 of 2, 8, {head}+{worker} set-up-1 workdir mount"),
    ]
    assert "Waiting for task resources on 2 nodes." in log
    assert (
        "failed with return code list:\x1b[0m [137, 7] (A Worker failed with return code 7, "
        "SkyPilot cleaned up the processes on other nodes with return code 137)\n"
    ) in log
    assert row["status"] == "FAILED"
    wait_for(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())), "the head's child to end", 15)


@pytest.mark.full
def test_a_preemption_takes_every_node_and_the_job_recovers(raw, sky_sandbox, tmp_path):
    job = raw.launch({"name": "spot", "num_nodes": 3, "run": sleeper(tmp_path)})
    first = sleepers(tmp_path, 3)
    raw.wait(job, status="RUNNING")
    sky_sandbox.preempt(f"spot-{job}")
    wait_until_gone(first)
    second = sleepers(tmp_path, 3)
    assert raw.wait(job, status="RUNNING")[0]["recovery_count"] == 1
    raw.call("/jobs/cancel", job_ids=[job])
    wait_until_gone(second)


@pytest.mark.full
def test_a_cluster_is_cancelled_stopped_started_and_taken_down_as_one(raw, sky_sandbox, tmp_path):
    def start_sleepers():
        task = yaml.safe_dump({"num_nodes": 2, "run": sleeper(tmp_path)})
        return raw.call("/exec", task=task, cluster_name="two")["job_id"], sleepers(tmp_path, 2)

    log = run_on(raw, "two", "/launch", {"num_nodes": 2, "setup": "[ $SKYPILOT_SETUP_NODE_RANK = 0 ] || exit 5"})
    assert re.search(r"setup failed. Failed workers: \(pid=\d+, returncode=5\)\. ", log)
    log = run_on(raw, "two", "/exec", {"name": "solo", "run": "echo $SKYPILOT_NUM_NODES"})
    assert lines(log) == [("head, rank=0, pid=N", "1")]
    run_on(raw, "two", "/exec", {"num_nodes": 2, "run": "echo kept-$SKYPILOT_NODE_RANK > ~/disk"})
    assert status_of(raw, "two") == "UP"

    job, running = start_sleepers()
    raw.call("/cancel", cluster_name="two", job_ids=[job])
    wait_until_gone(running)

    _, running = start_sleepers()
    raw.call("/stop", cluster_name="two")
    wait_until_gone(running)
    assert status_of(raw, "two") == "STOPPED"
    raw.call("/start", cluster_name="two")
    log = run_on(raw, "two", "/exec", {"num_nodes": 2, "run": "cat ~/disk"})
    assert [text for _, text in lines(log)] == ["kept-0", "kept-1"]

    _, running = start_sleepers()
    raw.call("/down", cluster_name="two")
    wait_until_gone(running)
    assert "two" not in sky_sandbox.status().clusters


@pytest.mark.full
def test_autostop_ends_what_was_left_on_every_node(raw, tmp_path):
    task = yaml.safe_dump({"num_nodes": 2, "run": f"setsid sh -c '{sleeper(tmp_path)}' >/dev/null 2>&1 &"})
    raw.call("/launch", task=task, cluster_name="dozing")
    left = sleepers(tmp_path, 2)
    raw.call("/autostop", cluster_name="dozing", idle_minutes=0, down=False)
    wait_for(lambda: status_of(raw, "dozing") == "STOPPED", "autostop", interval=2)
    wait_until_gone(left)
    raw.call("/down", cluster_name="dozing")


@pytest.mark.full
def test_the_largest_cluster_keeps_ranks_and_addresses_in_step(raw):
    script = 'echo $SKYPILOT_NODE_RANK $(cat ~/rank) $(echo "$SKYPILOT_NODE_IPS" | sed -n $((SKYPILOT_NODE_RANK + 1))p)'
    job = raw.launch({"num_nodes": 32, "setup": "echo $SKYPILOT_SETUP_NODE_RANK > ~/rank", "run": script})
    assert raw.wait(job)[0]["status"] == "SUCCEEDED"
    said = re.findall(rf"\(worker(\d+), rank=\1, pid=\d+, ip=({IP})\)\x1b\[0m \1 \1 \2\n", raw.log(job))
    assert sorted(int(rank) for rank, _ in said) == list(range(1, 32))
    assert len({ip for _, ip in said}) == 31


@pytest.mark.full
def test_a_pools_worker_has_several_nodes(raw):
    raw.apply_pool("pairs", num_nodes=2, setup="echo set-up-$SKYPILOT_SETUP_NODE_RANK > ~/mine")
    try:
        job = raw.launch({"name": "pooled", "num_nodes": 2, "run": "cat ~/mine"}, pool="pairs")
        assert raw.wait(job)[0]["status"] == "SUCCEEDED"
        assert [text for _, text in lines(raw.log(job))] == ["set-up-0", "set-up-1"]
    finally:
        raw.call("/jobs/pool_down", pool_names=["pairs"], all=False, purge=False)
