"""Only one start of a job saves its outputs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_sky.remote import turns
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import TransferError
from tests.support.saving import OUT, before_each_file, buckets, fetched, folder_with, manifests, save
from tests.support.waiting import wait_for


def test_a_start_after_the_save_runs_nothing_and_gives_the_result_that_goes_with_the_outputs(node):
    node.run("echo first > ~/out; echo ::sky-result::1", outputs=OUT)
    for name in ("out.manifest.json", "result.1.0.json"):  # as if it was preempted just before it wrote them
        node.store.delete(node.url(name))
    lines = node.printed("echo ran; echo second > ~/out; echo ::sky-result::2", outputs=OUT, again=True)
    assert (lines, node.result(), fetched(node, "out")) == (["::sky-result::1"], "1", "first\n")


def test_of_two_copies_the_one_that_ends_last_changes_nothing(node):
    with node.paused("true", "echo late > ~/out; echo ::sky-result::2", outputs=OUT) as late:
        node.run("echo first > ~/out; echo ::sky-result::1", outputs=OUT)
    results = [it for it in late.said.splitlines() if it.startswith("::")]
    assert (late.returncode, results[-1], node.result(), fetched(node, "out")) == (0, "::sky-result::1", "1", "first\n")


@pytest.mark.full
def test_a_start_whose_outputs_are_anothers_fails_if_it_cannot_have_that_ones_result(node):
    node.run("touch ~/out; echo ::sky-result::1", outputs=OUT, keeps_result=False)
    assert "::sky-result::" not in node.run("true", outputs=OUT, keeps_result=False, again=True, code=242)


@buckets
def test_a_start_that_is_cut_off_in_its_upload_is_overtaken_and_then_touches_nothing(node, opened, kind, quick_turns):
    if kind == "gcs":
        honour_conditions(opened)
    is_cut, goes_on = threading.Event(), threading.Event()

    class CutOff:
        """Its writes hang from the moment when one file is on its way, and arrive much later."""

        def __getattr__(self, name):
            def call(key, *arguments):
                if name == "write" and key.endswith("/out/a"):
                    is_cut.set()
                assert name != "write" or not is_cut.is_set() or goes_on.wait(60)
                return getattr(opened, name)(key, *arguments)

            return call

    with ThreadPoolExecutor(1) as thread:
        old = thread.submit(save, node, CutOff(), {"out": {"a": "old", "stale": "old"}}, result="old")
        try:
            assert is_cut.wait(60)
            new = save(node, opened, {"out": {"a": "new"}}, result="new")
            published = {it: node.store.get(node.url(it)) for it in ("out/a", "out.manifest.json")}
        finally:
            goes_on.set()
    assert (old.result().result, new.result, fetched(node, "out", opened)) == (["new"], ["new"], {"a": "new"})
    assert {it: node.store.get(node.url(it)) for it in published} == published


def honour_conditions(store):
    """Google's emulator ignores ifGenerationMatch, so this answers as Google's own service does."""
    from google.api_core.exceptions import PreconditionFailed

    make = store._bucket.blob

    def blob(key, **options):
        made = make(key, **options)
        upload = made.upload_from_string

        def upload_if(content, kind, if_generation_match):
            if if_generation_match == 0 and made.exists():
                raise PreconditionFailed(key)
            upload(content, kind)

        made.upload_from_string = upload_if
        return made

    store._bucket.blob = blob


def test_a_start_that_is_only_slow_keeps_its_turn(node, monkeypatch):
    monkeypatch.setattr(turns, "_BEAT", 0.02)
    is_slow, looks, disk = threading.Event(), [], Disk()
    disk.read = lambda key: looks.append(Disk().read(key)) or looks[-1]

    def linger(name):
        is_slow.set()
        wait_for(lambda: len(set(looks) - {None}) > 2, "the other start to see the turn renewed", 60, 0.02)

    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(save, node, before_each_file(Disk(), linger), {"out": {"a": "slow"}})
        assert is_slow.wait(60)
        assert save(node, disk, {"out": {"a": "other"}}).start == slow.result().start
    assert fetched(node, "out") == {"a": "slow"}


@buckets
def test_what_an_interrupted_start_has_left_is_replaced(node, opened):
    for name in ("out/a", "out/stale/b", "single/c"):
        node.store.put(node.url(name), b"old")
    save(node, opened, {"out": {"a": "new"}, "single": folder_with(node, {"f": "file"}) / "f"})
    kept = ["out.manifest.json", "out/a", "saved.0.json", "saving.0/1", "single", "single.manifest.json"]
    assert (node.store.names(str(node.execution / 0)), fetched(node, "single", opened)) == (kept, "file")


@pytest.mark.full
def test_a_manifest_alone_keeps_its_files_from_being_replaced(node):
    save(node, Disk(), {"out": {"a": "published"}})
    node.store.delete(node.url("saved.0.json"))
    with pytest.raises(TransferError, match="has been published"):
        save(node, Disk(), {"out": {"a": "junk"}})
    assert fetched(node, "out") == {"a": "published"}


def test_a_pipeline_publishes_at_its_end_what_each_stage_has_made_last(node):
    save(node, Disk(), {"out": {"a": "draft", "b": "draft"}, "data": {"a": "data"}}, stage=(0, False))
    save(node, Disk(), {}, stage=(1, False))
    assert manifests(node) == []
    save(node, Disk(), {"out": {"a": "tuned"}, "data": node.folder / "absent"}, stage=(2, True))
    assert (fetched(node, "out"), fetched(node, "data")) == ({"a": "tuned"}, {"a": "data"})


def test_no_manifest_is_written_for_an_earlier_stages_file_that_has_gone(node):
    save(node, Disk(), {"out": {"a": "1", "b": "2"}}, stage=(0, False))
    node.store.delete(node.url("out/b"))
    record = save(node, Disk(), {"report": {"a": "1"}}, stage=(1, True))
    assert (manifests(node), record.failed) == (["report"], {"out": [f"{node.url('out/b')} is no longer in the store"]})
