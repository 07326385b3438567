"""One contract for `sky_fake` and for the real SkyPilot: what a command does there, its script does here."""

import pytest
from airflow.sdk import DAG, ObjectStoragePath
from airflow.sdk import task as decorate
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_sky.errors import SkyJobFailedError, SkyTransferError
from airflow_sky.hooks import SkyHook
from airflow_sky.operators import (
    SkyCancelOperator,
    SkyClusterJobOperator,
    SkyJobOperator,
    SkyletJobOperator,
    SkyPoolApplyOperator,
    SkyPoolDownOperator,
    SkyServiceApplyOperator,
    SkyServiceDownOperator,
)
from airflow_sky.sensors import SkyJobExitCodeSensor, SkyJobStatusSensor, SkyPoolSensor, SkyServiceSensor
from tests.support import services, tasks
from tests.support.virtual_time import Recorder
from tests.support.waiting import wait_for

RESULT = """echo hello; echo '::sky-result::{"a": 1}'"""
KEYS = ("status", "exit_codes", "recoveries", "result", "results", "cached")


class Sky:
    """Runs tasks against one of the two. A script is given only to the fake."""

    def __init__(self, fake=None, sandbox=None):
        self.fake, self.sandbox, self.log = fake, sandbox, Recorder()

    def script(self, **ending):
        if self.fake:
            self.fake.script("task", **ending)

    def run(self, kind=SkyJobOperator, run_id=None, **options):
        pace = {"poll_interval": 1} if "Job" in kind.__name__ else {}
        pace = {"poke_interval": 1} if "Sensor" in kind.__name__ else pace
        where = {"run_id": run_id} if run_id else {}
        return tasks.execute(self.log(kind(task_id="task", dag=DAG("dag"), **pace, **options)), **where)


@pytest.fixture(params=["fake", pytest.param("sandbox", marks=pytest.mark.full)])
def sky(request, connect):
    if request.param == "fake":
        return Sky(fake=request.getfixturevalue("sky_fake"))
    sandbox = request.getfixturevalue("sky_sandbox")
    connect(
        "skypilot_default", conn_type="skypilot", host=sandbox.status().url, extra={"store": sandbox.status().store}
    )
    connect("skylet_default", conn_type="skylet", host=request.getfixturevalue("warm_cluster"))
    return Sky(sandbox=sandbox)


@pytest.mark.parametrize(
    "options",
    [
        {"spec": {"run": RESULT}, "deferrable": True},
        {"kind": SkyClusterJobOperator, "spec": {"run": RESULT}, "cluster": "warm"},
        {"kind": SkyletJobOperator, "command": RESULT},
    ],
    ids=["managed", "cluster", "skylet"],
)
def test_a_success(sky, options):
    sky.script(result={"a": 1}, log="hello")
    returned = sky.run(**options)
    assert [returned[key] for key in KEYS] == ["SUCCEEDED", [0], 0, {"a": 1}, [{"a": 1}], False]
    usage = "duration", "queue_time", "cost", "cost_is_estimate", "resources", "cluster"
    assert set(returned) == {*KEYS, *usage, "job_id", "job_ids", "name", "url", "outputs"}
    assert ") hello" in sky.log.text


def test_a_failure_a_skip_and_a_sensor_of_its_exit_code(sky):
    sky.script(exit_code=3, log="oops")
    with pytest.raises(
        SkyJobFailedError, match=r"(?s)ended FAILED with exit code 3\..*Last log lines:.*oops"
    ) as caught:
        sky.run(spec={"run": "echo oops; exit 3"})
    assert ("sky jobs logs" in str(caught.value), "ERROR: Job" in str(caught.value)) == (False, False)
    with pytest.raises(AirflowSkipException):
        sky.run(spec={"run": "exit 3"}, skip_on_exit_code=3)
    job_id = int(str(caught.value).split()[1])
    assert sky.run(SkyJobExitCodeSensor, job_id=job_id, allowed_exit_codes=[3]) == [3]
    with pytest.raises(AirflowFailException, match="FAILED"):
        sky.run(SkyJobStatusSensor, job_id=job_id)


def test_a_failed_setup(sky):
    sky.script(status="FAILED_SETUP")
    with pytest.raises(SkyJobFailedError, match=r"ended FAILED_SETUP with exit code 1\. Its `setup` failed"):
        sky.run(spec={"setup": "exit 1", "run": "true"})


def test_outputs_inputs_and_the_cache(sky):
    on_warm = {"kind": SkyClusterJobOperator, "cluster": "warm", "ignore_changes": ["warm"]}
    make = {"spec": {"run": "mkdir ~/m; printf w > ~/m/w"}, "outputs": {"model": "~/m"}, "cache": "contract"}
    sky.script(outputs={"model": {"w": "w"}})
    sky.script(outputs={"model": None})
    sky.script()
    first = sky.run(**on_warm, **make)
    assert (ObjectStoragePath(first["outputs"]["model"]) / "w").read_text() == "w"
    assert sky.run(**on_warm, **make) == first | tasks.FROM_CACHE
    with pytest.raises(SkyJobFailedError, match="did not make every declared output"):
        sky.run(**on_warm, spec={"run": "true"}, outputs={"model": "~/m"})
    reader = sky.run(**on_warm, spec={"run": "cat ~/in/w"}, inputs={"~/in": first["outputs"]["model"]})
    assert reader["exit_codes"] == [0]
    with pytest.raises(SkyTransferError, match="the program was not started"):
        sky.run(**on_warm, spec={"run": "true"}, inputs={"~/in": f"{first['outputs']['model']}/absent"})


def test_a_pipeline(sky):
    sky.script(result={"a": 1})
    returned = sky.run(spec=[{"name": "one", "run": "true"}, {"name": "two", "run": RESULT}])
    assert (returned["result"], returned["results"]) == ({"a": 1}, [None, {"a": 1}])


def test_a_preemption(sky, tmp_path):
    sky.script(preemptions=1)
    run = f"[ -e {tmp_path}/ran ] || {{ touch {tmp_path}/ran; sleep 300; }}"
    job = sky.run(spec={"run": run}, wait_for_completion=False, run_id="preempted")
    if sky.sandbox:
        sky.run(SkyJobStatusSensor, job_id=job, target_statuses="RUNNING")
        wait_for((tmp_path / "ran").exists, "the job to run")
        sky.sandbox.preempt(f"{job['name']}-{job['job_id']}")
    task = SkyJobOperator(task_id="task", dag=DAG("dag"), spec={"run": run}, poll_interval=1, retries=1)
    returned = tasks.execute(task, run_id="preempted", try_number=2)
    assert (returned["job_id"], returned["status"], returned["recoveries"]) == (job["job_id"], "SUCCEEDED", 1)


def test_a_live_job_is_sensed_and_cancelled(sky):
    sky.script(status="RUNNING")
    job = sky.run(spec={"run": "sleep 300"}, wait_for_completion=False)
    assert job["status"] is None
    sensed = sky.run(SkyJobStatusSensor, job_name=job["name"], target_statuses="RUNNING", deferrable=True)
    assert (sensed["job_id"], sensed["status"]) == (job["job_id"], "RUNNING")
    assert sky.run(SkyCancelOperator, job_id=job) == [job["job_id"]]
    assert [row["status"] for row in SkyHook().queue([job["job_id"]])["jobs"]] == ["CANCELLED"]


def test_a_pool_with_ranks_and_a_function(sky):
    def pair():
        return 1, {2}

    for _ in range(2):
        assert sky.run(SkyPoolApplyOperator, sky_pool="contract", spec={"setup": "true"}, workers=1) == "contract"
    assert "Pool contract is already as asked" in sky.log.text
    assert sky.run(SkyPoolSensor, sky_pool="contract") == 1
    sky.script(result=(1, {2}))
    task = decorate.sky(task_id="task", dag=DAG("dag"), sky_pool="contract", num_jobs=2, poll_interval=1)(pair)()
    assert tasks.execute(task.operator) == [(1, {2})] * 2
    sky.run(SkyPoolDownOperator, sky_pool="contract")
    assert SkyHook().pool_status("contract") == []


def test_a_service_and_a_version_that_fails(sky, tmp_path):
    def apply(text):
        inputs = services.model(tmp_path, text)
        options = {"spec": services.spec(), "inputs": inputs, "poll_interval": 1, "deferrable": True}
        done = sky.run(SkyServiceApplyOperator, service="served", **options)
        assert not sky.fake or sky.fake.launch_of("task").inputs == inputs
        return done

    first = apply("one")
    assert (first["version"], first["replicas"], apply("one")) == (1, 1, first)
    sky.script(exit_code=3, log="the model cannot be loaded")
    for good in (1, 3):
        said = rf"(?s)Version {good + 1} .*version {good} serves again, as version {good + 2}.*cannot be loaded"
        with pytest.raises(SkyJobFailedError, match=said):
            apply("broken")
    assert sky.run(SkyServiceSensor, service="served", any_version=True) | {"previous_version": None} == first | {
        "version": 5
    }
    sky.run(SkyServiceDownOperator, service="served")
    assert "Service served is gone" in sky.log.text
