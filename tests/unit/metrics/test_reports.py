"""How the reports of a task's starts become one history, and which of them `stop_early` acts on."""

import json
from types import SimpleNamespace

import anyio
import pytest

from airflow_sky.airflow_api.record import FilesRecord, TaskRecord
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import Limits
from airflow_sky.jobs.owner import Fingerprint, Owner
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.metrics import task_metrics
from airflow_sky.metrics.reports import joined
from airflow_sky.metrics.stop_early import StopEarly
from airflow_sky.remote.curves import History
from airflow_sky.remote.reporting import Report, Start, new_file
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import Transfer
from airflow_sky.spec.files import StopRule
from tests.support import virtual_time


def report(losses, try_number=1, max_tries=0, stage=0, launch="launch", has_ended=False, name="loss", resumed=False):
    history = History()
    for step, loss in losses.items():
        history.take(json.dumps({"step": step, name: loss}), lambda text: False)
    return Report(Start(1.0, try_number, stage, 0.0, max_tries, launch, resumed), history, has_ended, 0.0)


def shape(*reports):
    history = joined(reports[::-1]).history
    return {name: [it.step for it in curve.points] for name, curve in history.curves.items()}, history.recoveries


def test_a_retry_and_a_clear_that_resumes_go_on_and_one_that_starts_afresh_does_not():
    first = report({1: 1, 2: 1, 3: 1})
    assert (
        shape(first, report({3: 1, 4: 1}, 2))
        == shape(first, report({3: 1, 4: 1}, 2, 1, resumed=True))
        == ({"loss": [1, 2, 3, 4]}, [3])
    )
    assert shape(first, report({2: 1}, 2, 1, name="error")) == ({"error": [2]}, [])
    assert shape(first, report({1: 1}, stage=1, name="error")) == ({"loss": [1, 2, 3], "error": [1]}, [])


class Counting(Disk):
    calls, is_down = 0, False

    def list(self, key):
        self.calls += 1
        if self.is_down:
            raise OSError("it is down")
        return super().list(key)

    def read(self, key):
        self.calls += 1
        return super().read(key)


@pytest.fixture
def sweep(tmp_path):
    """Three good trials have reported. `judge` watches launches for three intervals, and gives their stops."""
    folder, disk, log = StoreUrl("file", "", str(tmp_path)), Counting(), virtual_time.Recorder()
    transfer = Transfer(disk, 0, print)

    def put(index, content):
        transfer.write(new_file(folder / index), content if isinstance(content, bytes) else content.encode())

    async def open_store():
        return transfer

    async def judge(*launches):
        handles = [JobHandle([1], "job", 0, fingerprint=Fingerprint(launch_id=it)) for it in launches]
        rule, store = StopRule("loss", "min", 1), SimpleNamespace(open=open_store)
        limits = [StopEarly(rule, str(folder), store, it, 15, log) for it in handles]
        for limit in limits:
            limit.join(lambda: None)
        await anyio.sleep(40)
        found = [await it.update([]) for it in limits]
        for limit in limits:
            limit.leave()
        return [it and it.stop.step for it in found]

    for index in range(3):
        put(index, report({1: 1, 2: 1}, launch=f"good{index}"))
    return SimpleNamespace(put=put, judge=lambda *it: virtual_time.run(judge(*it)), disk=disk, log=log, folder=folder)


def test_all_trials_share_one_listing_and_a_file_is_read_once(sweep):
    sweep.put(3, report({1: 9, 2: 9}, launch="bad"))
    assert (sweep.judge("good0", "good1", "good2", "bad"), sweep.disk.calls) == ([None, None, None, 2], 3 + 4)


@pytest.mark.parametrize(
    "reports",
    [
        pytest.param([report({1: 9}, launch="earlier")], id="only an earlier try has reported"),
        pytest.param([report({1: 9}, has_ended=True)], id="its program has ended"),
        pytest.param([report({1: 9}, 2, 1)], id="it alone was cleared"),
        pytest.param([report({1: 9}, name="other")], id="it lacks the metric"),
        pytest.param([b"{", b'{"format": 1, "start": 3}'], id="its files are damaged"),
    ],
)
def test_a_trial_is_not_stopped_if(sweep, reports):
    for it in reports:
        sweep.put(3, it)
    assert (sweep.judge("launch"), sweep.log.text) == ([None], "")


def test_a_task_finds_its_stop_and_its_history_when_the_watch_has_died_and_the_log_is_lost(sweep, monkeypatch):
    monkeypatch.setattr(task_metrics, "write_attempts", lambda *_, **__: None)
    sweep.put(3, report({1: 9, 2: 8}, has_ended=True))
    files, limits = (
        FilesRecord(str(sweep.folder), "", 1, metrics=str(sweep.folder)),
        Limits(stop_early=StopRule("loss", "min", 1)),
    )
    record = TaskRecord(files=files, options=WatchOptions(15, 60, "final", limits=limits))
    own = task_metrics.TaskMetrics(Owner("", "dag", "run", "trial", 3, 1.0, 0, 1), {}, sweep.log)

    def stop_of(launch, status):
        handle = JobHandle([1], "job", 0, fingerprint=Fingerprint(launch_id=launch))
        return own.with_lost_stop(record, handle, Outcome(status, None, 0, 1, "")).stop

    assert (stop_of("launch", "CANCELLED").step, stop_of("launch", "FAILED"), stop_of("good0", "CANCELLED")) == (
        2,
        None,
        None,
    )
    assert own.conclude(record, Outcome("SUCCEEDED", [0], 0, 1, "")).last_values == {"step": 2, "loss": 8}


def test_nothing_is_stopped_while_the_store_is_down(sweep):
    sweep.put(3, report({1: 9}))
    sweep.disk.is_down = True
    assert sweep.judge("launch") == [None]
    assert "stop_early may not hold for now, and the job goes on" in sweep.log.text
