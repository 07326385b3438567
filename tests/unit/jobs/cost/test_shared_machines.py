"""What jobs pay on clusters, workers and replicas, worked by hand. Eight H100s cost $80 an hour here."""

import time
from dataclasses import replace

import pytest

from airflow_sky.client.label import Label
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.backends.rows import parse_cluster_job
from airflow_sky.jobs.cost.charges import Tenant
from airflow_sky.jobs.cost.lookup import read_costs
from airflow_sky.jobs.cost.usage import grouped, read_usage, within
from airflow_sky.jobs.owner import Owner
from tests.support.jobs import rental, row
from tests.support.scripted import Failed, Scripted, meter_of, table
from tests.support.virtual_time import run

HOUR = 3600


def owner(dag, sent_at=0.0, try_number=1):
    return Owner(
        "prod", dag, "run", "task", -1, 0.0, 2, try_number, send_id=f"{dag}{try_number}", sent_at=sent_at * HOUR
    )


def ran(number, dag, start, end, resources="1x[H100:8]", status="SUCCEEDED", **values):
    """A row of a cluster's table. Times are in hours."""
    times = {"submitted_at": start * HOUR, "start_at": start * HOUR, "end_at": end and end * HOUR}
    metadata = owner(dag, **{"sent_at": start} | values).to_metadata() if dag else None
    return {"job_id": number, "job_name": dag, "status": status, "resources": resources, "metadata": metadata, **times}


def cluster(start, end, last, name="gpus", down=False, **values):
    label = Label(name, last.to_metadata() | ({"down": "1"} if down else {})) if last else "sky launch"
    return rental(name, start * HOUR, end * HOUR, 80, last_creation_command=str(label), **values)


def recorded(job, name="gpus", down=False, conn_id=""):
    return Tenant(name, (found := parse_cluster_job(job)), found.owner.sent_at, down, conn_id)


def server(report, queue=(), managed=(), **routes):
    routes = {"/jobs/queue/v2": table(*managed), "/jobs/pool_status": [], "/queue": queue, **routes}
    return Scripted({"/cost_report": report, **routes})


def items(scripted, records=(), since=0, prices=None):
    return run(read_usage(meter_of(ManagedBackend(scripted.client()), prices), since * HOUR, recorded=records))


def bill(*arguments, key="cost", by="dag", **options):
    return {it[by]: pytest.approx(it[key], abs=0.1) for it in grouped(items(*arguments, **options), by, "prod")}


def tasks_cost(scripted, job, name="gpus", down=False):
    found = parse_cluster_job(job)
    return run(read_costs(meter_of(ClusterBackend(scripted.client(), name, down)), [found], found.owner.sent_at))[
        found.job_id
    ]


JOBS = [ran(1, "train", 1, 3), ran(2, "probe", 4, 4.5, "1x[H100:2]", "FAILED"), ran(3, None, 5, 6, "1x[H100:4]")]


def test_the_last_launch_on_a_cluster_does_not_get_its_bill():
    up = server([cluster(0.5, 8, owner("probe"), is_up=True)], JOBS)
    assert bill(up) == {"(idle clusters)": 600 - 210, "train": 160, "(not from a DAG)": 40, "probe": 10}
    assert bill(up, key="failed_cost") == {"(idle clusters)": 0, "train": 0, "(not from a DAG)": 0, "probe": 10}
    assert [tasks_cost(up, it).dollars for it in JOBS[:2]] == [160, 10]
    assert list(bill(up, by="run"))[1::2] == ["train/run", "probe/run"]


def test_idle_time_is_where_it_was():
    up = server([cluster(0.5, 8, owner("probe"), is_up=True)], JOBS)
    assert bill(up, since=2) == {"(idle clusters)": 480 - 130, "train": 80, "(not from a DAG)": 40, "probe": 10}
    assert [(it.purpose, it.charge.dollars) for it in within(items(up), HOUR, 3 * HOUR)] == [("work", 160)]


@pytest.mark.parametrize("state", [{}, {"is_up": True}], ids=["gone", "not answering"])
def test_airflows_records_stand_in_for_a_table_that_cannot_be_read(state):
    gone = server([cluster(0.5, 8, owner("probe"), **state)], Failed("CommandError", "ssh has failed"))
    assert bill(gone, list(map(recorded, JOBS[:2]))) == {"(idle clusters)": 430, "train": 160, "probe": 10}
    assert bill(gone) == {"(clusters whose jobs are unknown)": 600}
    only_launched = recorded(JOBS[0] | dict.fromkeys(("submitted_at", "start_at", "end_at")))
    assert bill(gone, [only_launched, recorded(JOBS[1])]) == {"(clusters whose jobs are unknown)": 590, "probe": 10}


def test_a_record_counts_only_for_its_own_server_and_its_own_cluster_of_that_name():
    report = [cluster(0.5, 3.5, owner("train")), cluster(4, 5, owner("probe"))]
    elsewhere = recorded(ran(9, "other", 4.5, 5), conn_id="another server")
    records = [recorded(JOBS[0], conn_id="the same server"), recorded(JOBS[1]), elsewhere]
    assert bill(server(report), records) == {"train": 160, "(idle clusters)": 80 + 70, "probe": 10}


def test_a_job_that_was_last_seen_running_has_ended_when_its_cluster_stopped():
    stopped = cluster(1, 4, owner("train")) | {"usage_intervals": [[HOUR, 3 * HOUR], [9 * HOUR, 10 * HOUR]]}
    records = [recorded(ran(1, "train", 2, None, status="RUNNING"))]
    assert bill(server([stopped]), records) == {"(idle clusters)": 160, "train": 80}


def test_jobs_that_hold_more_than_the_cluster_divide_it_while_they_overlap():
    jobs = [ran(1, "a", 1, 3, "1x[CPU:1+]"), ran(2, "b", 2, 5, "1x[CPU:0.5]")]
    up = server([cluster(1, 6, owner("b"), is_up=True)], jobs)
    assert bill(up) == {"a": 80 + 40, "b": 40 + 160, "(idle clusters)": 80}
    assert [tasks_cost(up, it).dollars for it in jobs] == [120, 200]


@pytest.mark.parametrize(("status", "lost"), [("FAILED", 160), ("CANCELLED", 160), ("SUCCEEDED", 0), ("RUNNING", 0)])
def test_a_tasks_own_cluster_is_lost_with_its_job_although_no_retry_follows(status, lost):
    name, job = owner("train").cluster_name(), ran(1, "train", 1.5, None, status=status, sent_at=1)
    gone = server([cluster(1, 3, owner("train", 1), name, down=True)])
    assert bill(gone, [recorded(job, name, True)], key="failed_cost") == {"train": lost}
    assert bill(gone) == {"train": tasks_cost(gone, job, name, True).dollars} == {"train": 160}


def test_each_try_pays_for_its_own_cluster_of_the_one_name():
    name = owner("train").cluster_name()
    gone = server([cluster(1, 2, owner("train", 1), name, True), cluster(3, 6, owner("train", 3, 2), name, True)])
    assert (bill(gone), bill(gone, key="failed_cost")) == ({"train": 320}, {"train": 80})
    assert tasks_cost(gone, ran(1, "train", 1, 2), name, True).dollars == 80


def test_a_task_that_takes_a_kept_cluster_down_pays_only_from_its_launch():
    gone = server([cluster(0.5, 5, owner("last", 4), down=True)])
    records = [recorded(JOBS[0]), recorded(last := ran(2, "last", 4.2, 4.9, sent_at=4), down=True)]
    assert bill(gone, records) == {"train": 160, "(idle clusters)": 120, "last": 80}
    assert tasks_cost(gone, last, down=True).dollars == 80


def test_an_ended_jobs_cost_is_not_final_while_its_cluster_is_up():
    name, job = owner("train").cluster_name(), ran(1, "train", 1, 2)
    costs = [
        tasks_cost(server([cluster(1, 3, owner("train"), name, True, is_up=it)]), job, name, True) for it in (1, 0)
    ]
    assert [(it.dollars, it.is_estimate, it.is_open) for it in costs] == [(160, True, True), (160, False, False)]


@pytest.mark.parametrize("cloud", ["Kubernetes", "Slurm", "SSH"])
def test_five_hours_in_a_queue_cost_nothing(cloud):
    name, job = owner("train").cluster_name(), ran(1, "train", 6, 7, sent_at=1)
    times = {"submitted_at": HOUR, "start_at": 6 * HOUR, "end_at": 7 * HOUR, "job_duration": HOUR}
    report = [cluster(1, 7, owner("train", 1), name, True, cloud=cloud), cluster(1, 7, None, "stage0-7", cloud=cloud)]
    both = server(report, managed=[row("SUCCEEDED", metadata=owner("managed").to_metadata(), **times)])
    assert bill(both, [recorded(job, name, True)]) == {"train": 80, "managed": 80}
    assert (tasks_cost(both, job, name, True).dollars, all(it.charge.is_estimate for it in items(both))) == (80, True)


def pooled(start, end, worker, **values):
    times = {"start_at": start * HOUR, "end_at": end * HOUR, "job_duration": (end - start) * HOUR}
    where = {"pool": "gpus", "current_cluster_name": worker, "resources": "1x[H100:8]"}
    return row("SUCCEEDED", **times | where | {"metadata": owner("train").to_metadata()} | values)


def test_a_pools_job_that_has_recovered_is_not_paid_twice():
    job = pooled(1, 6, "gpus-2", recovery_count=1, last_recovered_at=4 * HOUR, job_duration=4 * HOUR)
    report = [rental("gpus-1", 0.5 * HOUR, 3 * HOUR, 80), rental("gpus-2", 3.5 * HOUR, 7 * HOUR, 40)]
    assert bill(server(report, managed=[job])) == {"train": 160 + 80, "(idle pool workers)": 40 + 60}


def test_a_job_that_asks_for_cpus_pays_for_those():
    worker = rental("gpus-1", HOUR, 2 * HOUR, 3.2, "1x(cpus=64, mem=256, m6i.16xlarge, ...)")
    found = bill(server([worker], managed=[pooled(1, 2, "gpus-1", resources="1x[CPU:16+]")]))
    assert found == {"(idle pool workers)": 2.4, "train": 0.8}


def test_replicas_and_workers_are_known_by_their_tasks_when_their_service_or_pool_has_gone():
    tasks = {
        "model-1": "envs:\n  pool: x\nservice:\n  replicas: 2\n",
        "model-2": "service:\n  replicas: 2\nenvs:\n  pool: x\n",
        "old-1": "service:\n  readiness_probe: /\n  pool:\n    workers: 1\n",
        "older-1": "pool:\n  workers: 1\n",
        "box-1": "run: |\n  service: x\n",
    }
    report = [cluster(1, 2, None, name, last_creation_yaml=task) for name, task in tasks.items()]
    assert bill(server(report)) == {"(idle pool workers)": 160, "(service model)": 160, "(not from a DAG)": 80}


def test_a_separate_controllers_replicas_count_while_they_exist():
    replica = {
        "name": "model-1",
        "status": "READY",
        "launched_at": time.time() - 2 * HOUR,
        "resources_str": "1x(gpus=L4:1)",
    }
    failed = replica | {"name": "model-2", "status": "FAILED_PROBING"}
    routes = {"/serve/status": [{"name": "model", "replica_info": [replica, failed]}]}
    assert bill(server([], **routes), prices={"L4": 5}) == {"(service model)": 10}


def test_another_airflows_run_is_named_as_that():
    job = ran(1, "train", 1, 2) | {"metadata": replace(owner("train"), deployment="staging").to_metadata()}
    assert bill(server([cluster(1, 2, owner("train"), is_up=True)], [job]), by="run") == {"staging: train/run": 80}
