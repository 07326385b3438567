import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_sky.jobs.owner import Owner

OWNER = Owner("prod", "nightly", "scheduled__2026-01-01T00:00:00+00:00", "train", -1, 1767225600.5, 2, 1)


@settings(derandomize=True)
@given(st.text(), st.text(), st.integers(-1, 10**6), st.none() | st.text())
def test_any_task_gets_a_name_that_skypilot_and_a_shell_accept(dag_id, task_id, index, prefix):
    owner = replace(OWNER, dag_id=dag_id, task_id=task_id, map_index=index, airflow_id="5e1f0a")
    name = owner.job_name(prefix)
    assert re.fullmatch(r"[a-zA-Z][a-zA-Z0-9]*(-[a-zA-Z0-9]+)*", name)
    assert name.endswith(owner.key)
    assert len(name.removeprefix("job-")) <= 63
    assert Owner.from_metadata(owner.to_metadata()) == owner


def test_the_key_tells_task_instances_apart_and_tries_not():
    changes = {"deployment": "staging", "dag_id": "x", "run_id": "x", "task_id": "x", "map_index": 0}
    assert len({OWNER.key, *(replace(OWNER, **{name: value}).key for name, value in changes.items())}) == 6
    assert replace(OWNER, try_number=5, max_tries=7).key == OWNER.key


def with_changes(**changes):
    return json.dumps({**OWNER.encode(), **changes})


@pytest.mark.parametrize(
    "stored", ["", "[]", '{"format": 1}', with_changes(format=2), with_changes(try_number="x"), 3, None]
)
def test_metadata_that_cannot_be_read_names_no_owner(stored):
    assert Owner.from_metadata({"airflow_sky": stored}) is None


def test_an_owner_survives_fields_that_another_release_has_added_or_lacks():
    stored = json.loads(with_changes(cost=1.5))
    del stored["ranks"]
    assert Owner.from_metadata({"airflow_sky": json.dumps(stored)}) == OWNER
