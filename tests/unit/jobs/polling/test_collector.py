import gc
import weakref
from contextlib import ExitStack

from airflow_sky.jobs.polling.collector import Freezer


class Cycle:
    def __init__(self):
        self.me = self


def test_objects_are_frozen_only_among_more_triggers_than_airflows_default():
    freezer, before = Freezer(), gc.get_freeze_count()
    with ExitStack() as triggers:
        for _ in range(1000):
            triggers.enter_context(freezer)
        assert gc.get_freeze_count() <= before
        for _ in range(250):
            triggers.enter_context(freezer)
        assert gc.get_freeze_count() > before
    assert gc.get_freeze_count() == 0


def test_a_triggerer_that_stays_crowded_still_frees_its_garbage():
    freezer, cycle = Freezer(), Cycle()
    is_alive = weakref.ref(cycle)
    with ExitStack() as triggers:
        for _ in range(1250):
            triggers.enter_context(freezer)
        del cycle
        gc.collect()
        assert is_alive()
        for _ in range(3000):
            with freezer:
                pass
        assert not is_alive()
