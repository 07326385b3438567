"""A pool's job that its worker is given again, as an overloaded controller does it."""

import pytest
import yaml

from tests.support.waiting import wait_for

pytestmark = pytest.mark.full


@pytest.fixture
def own(new_case):
    with new_case("started twice") as case:
        yield case


def test_the_command_runs_once_and_each_copy_has_its_outcome(own, tmp_path):
    case, folder, raw = own, tmp_path, own.raw
    raw.apply_pool(case.name, setup="true", resources={"cpus": 4})
    try:
        run = f"cd {folder}; echo $SKYPILOT_TASK_ID >> runs; until [ -e go ]; do sleep 0.2; done; echo ::sky-result::7"
        task = case.start(run, sky_pool=case.name, sky_resources={"cpus": 1})
        task_id = wait_for(lambda: (folder / "runs").exists() and (folder / "runs").read_text().strip(), "the job")
        [sent] = [it.json()["task"] for it in case.proxy.seen if it.route == "/jobs/launch"]
        again = {"run": list(yaml.safe_load_all(sent))[-1]["run"], "envs": {"SKYPILOT_TASK_ID": task_id}}
        [worker] = [it for it in case.sandbox.status().clusters if it.startswith(case.name)]

        def start_again():
            raw.call("/exec", task=yaml.safe_dump(again), cluster_name=worker)
            return max(it["job_id"] for it in raw.call("/queue", cluster_name=worker, all_users=True))

        def log(job_id):
            return raw.send("/logs", cluster_name=worker, job_id=job_id, follow=False).text

        during = start_again()
        wait_for(lambda: "started this job again" in log(during), "the second copy", interval=2)
        (folder / "go").touch()
        assert task.result()["result"] == 7
        after = start_again()

        def statuses():
            rows = raw.call("/queue", cluster_name=worker, all_users=True)
            return [it["status"] for it in rows if it["job_id"] in (during, after) and it["end_at"]]

        wait_for(lambda: len(statuses()) == 2, "the copies to end", interval=2)
        assert (statuses(), ["::sky-result::7" in log(it) for it in (during, after)]) == (["SUCCEEDED"] * 2, [True] * 2)
        assert (folder / "runs").read_text().split() == [task_id]
    finally:
        raw.call("/jobs/pool_down", pool_names=[case.name])
