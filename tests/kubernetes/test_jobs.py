"""Jobs, clusters, files, pools and services on Kubernetes. Each case ends by checking that no pod of it is left."""

import functools
import os
import subprocess

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.errors import SkyError, SkyJobFailedError
from airflow_sky.operators import (
    SkyClusterDownOperator,
    SkyClusterJobOperator,
    SkyJobOperator,
    SkyPoolApplyOperator,
    SkyPoolDownOperator,
    SkyServiceApplyOperator,
    SkyServiceDownOperator,
)
from airflow_sky.remote.reporting import Report
from airflow_sky.sensors import SkyPoolSensor
from tests.kubernetes.case import SMALL
from tests.kubernetes.rig import layout
from tests.stock import scripts, uploads
from tests.support import functions, services
from tests.support.stores import S3Store
from tests.support.training import Training, torch_packages

pytestmark = pytest.mark.side_by_side

FUNCTION = """
    import os, pathlib, socket
    from airflow.sdk import task
    from airflow_sky import log_metrics

    def train(noise):
        log_metrics(step=1, loss=0.25)
        print("the key is", os.environ["KEY"])
        pathlib.Path.home().joinpath("model").write_text("weights")
        return socket.gethostname(), noise[::-1]
"""


def test_a_service_answers_from_its_pod_and_keeps_serving_through_a_version_that_has_no_image(case):
    options = {"service": case.name, "spec": services.spec(), "inputs": services.model(case.folder, "one")}
    endpoint = case.run(SkyServiceApplyOperator, poll_interval=5, **options)["endpoint"]
    assert (services.ask(endpoint), len(case.pods())) == ("one", 1)
    absent = {"image_id": f"docker:{layout.REGISTRY}/absent:1"}
    with pytest.raises(SkyJobFailedError, match=r"image does not exist.*absent:1: not found.*version 1 serves again"):
        case.run(SkyServiceApplyOperator, poll_interval=5, sky_resources=absent, deferrable=True, **options)
    assert services.ask(endpoint) == "one"
    case.run(SkyServiceDownOperator, service=case.name)


@pytest.mark.timeout(3000)
def test_no_request_meets_a_version_that_fails_its_check_or_is_lost_in_a_rollback(case):
    services.check_deploys(case, case.run, case.folder, 5)


def test_a_pool_runs_ranks_on_its_pod_and_keeps_their_outputs_on_a_volume(case):
    (disk := case.folder / "disk").mkdir(mode=0o777)
    disk.chmod(0o777)
    volume = {"name": case.name, "volume_type": "k8s-hostpath", "cloud": "kubernetes"}
    case.raw.call("/volumes/apply", config={"host_path": str(disk)}, **volume)
    (store := layout.ROOT / f"volume-{case.name}").symlink_to(disk)  # Only the volume puts that path into a pod.
    case.set_extra(store=f"file://{store}")
    case.run(SkyPoolApplyOperator, sky_pool=case.name, workers=1, spec={"volumes": {str(store): case.name}})
    assert case.run(SkyPoolSensor, sky_pool=case.name, timeout=600) == 1
    [worker] = case.pods()
    make = {"spec": {"run": "hostname > ~/out"}, "outputs": {"host": "~/out"}, "sky_pool": case.name}
    url = case.run(SkyJobOperator, deferrable=True, **make)["outputs"]["host"]
    assert (disk / url.removeprefix(f"file://{store}/")).read_text() == f"{worker}\n"
    read = {"spec": {"run": 'echo "::sky-result::\\"$(cat host) $SKYPILOT_JOB_RANK\\""'}, "inputs": {"host": url}}
    assert case.run(SkyJobOperator, sky_pool=case.name, num_jobs=2, **read)["results"] == [f"{worker} 0", f"{worker} 1"]
    case.run(SkyPoolDownOperator, sky_pool=case.name)


def test_a_job_whose_pod_is_deleted_recovers_and_the_log_has_both_runs(case):
    run = 'echo "started at $(date +%s%N)"\n' + case.script('echo "::sky-result::5"', hold=True)
    task = case.start(case.task(SkyJobOperator, spec={"run": run}, logs="live", deferrable=True))
    case.wait_for_log(") started at", task)
    [pod] = case.pods()
    case.rig.delete(pod)
    case.release()
    result = task.result()
    assert (result["recoveries"], result["result"], len(case.runs), len(set(case.output()))) == (1, 5, 2, 2)
    assert "earlier lines that are not above are lost" in case.log.text


def test_pytorch_ends_with_the_same_weights_although_its_pod_is_deleted_again_and_again(case):
    bucket = S3Store(layout.S3_URL, case.name)
    aws = case.connect("aws", **bucket.connection)
    case.set_extra(store=bucket.url.replace("://", f"://{aws}@"))
    subprocess.run(["cp", "-a", torch_packages(), case.folder / "torch"], check=True)
    training = Training(case.folder, case.folder / "torch")
    task = case.start(case.task(SkyJobOperator, credentials={"aws": aws}, logs="final", **training.options))

    def saves():
        return [it for it in bucket.names(bucket.url) if "/saves/" in it]

    training.disturb(1, lambda: functools.partial(case.rig.delete, *case.pods()), lambda: saves()[-1:])
    result, starts = task.result(), training.starts()
    assert (result["result"], result["recoveries"], saves()) == (training.undisturbed(), 3, [])
    assert (starts[0], starts == sorted(set(starts))) == (0, True)


def test_a_cluster_that_is_kept_after_a_failure_takes_its_pod_down_by_itself(case):
    with pytest.raises(SkyJobFailedError, match="is kept until"):
        case.run(SkyClusterJobOperator, spec={"run": "exit 3"}, keep_on_failure=60)
    assert len(case.pods()) == 1
    case.wait_for(lambda: not case.pods(), "the autodown")


def test_a_failure_on_one_of_two_pods_has_each_ones_exit_code(case):
    with pytest.raises(SkyJobFailedError, match=r"(?s)ended FAILED with exit codes \[7, 137\].*no space left"):
        case.run(SkyJobOperator, spec={"run": scripts.RANK_1_FAILS}, num_nodes=2)


def test_uploads_reach_a_managed_job(case):
    result = case.run(SkyJobOperator, **uploads.options(case, has_buckets=False))
    assert (result["status"], result["result"]) == ("SUCCEEDED", uploads.EXPECTED | {"bucket": []})


def test_a_function_keeps_its_files_and_metrics_on_s3_and_its_secret_out_of_the_log(case):
    bucket = S3Store(layout.S3_URL, case.name)
    aws = case.connect("aws", **bucket.connection)
    case.set_extra(store=bucket.url.replace("://", f"://{aws}@"))
    functions.write(case.folder, {"dag.py": FUNCTION})
    module, options = functions.load(case.folder / "dag.py"), case.defaults(SkyJobOperator)
    options["dag"].fileloc = module.__file__
    options |= {"credentials": {"aws": aws}, "secrets": {"KEY": "planted-key"}, "outputs": {"model": "~/model"}}
    noise = os.urandom(3_000_000)
    task = module.task.sky(sky_resources=SMALL, deferrable=True, **options)(module.train)(noise).operator
    host, turned = functions.pulled(case.start(task).result())
    assert (host.startswith(case.name), host.endswith("-head"), turned == noise[::-1]) == (True, True, True)
    [model] = [it for it in bucket.names(bucket.url) if it.endswith("/model")]
    assert bucket.get(f"{bucket.url}/{model}") == b"weights"
    [report] = [it for it in bucket.names(bucket.url) if "/metrics-" in it]
    assert Report.decode(bucket.get(f"{bucket.url}/{report}")).history.last_values == {"step": 1, "loss": 0.25}
    assert ("the key is ***" in case.output(), "planted-key" in case.log.text) == (True, False)


def test_a_kept_cluster_needs_a_down_and_the_loss_of_its_pod_fails_its_task(case):
    with pytest.raises(AirflowFailException, match="on kubernetes it could not be stopped"):
        case.run(SkyClusterJobOperator, spec={"run": "true"}, down=False)
    assert case.sent("/launch") == []

    def on_the_cluster(run):
        task = case.task(SkyClusterJobOperator, spec={"run": run}, down=False)
        SkyClusterDownOperator(task_id="down", cluster=case.name, dag=task.dag)
        return case.start(task)

    with pytest.raises(SkyJobFailedError, match="ended FAILED with exit code 7"):
        on_the_cluster("exit 7").result()
    [pod] = case.pods()
    task = on_the_cluster(case.script(hold=True))
    case.wait_for(lambda: case.runs, "the job to run", task)
    case.rig.delete(pod)
    with pytest.raises(SkyError, match=r"has lost a node|no longer has job 2"):
        task.result()
    case.run(SkyClusterDownOperator, cluster=case.name)
    assert case.runs == [pod]
