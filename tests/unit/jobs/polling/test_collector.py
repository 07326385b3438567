import gc
import weakref
from contextlib import ExitStack

import pytest

from airflow_sky.jobs.polling.collector import Freezer


class Cycle:
    def __init__(self):
        self.me = self


def test_objects_are_frozen_only_among_hundreds_of_triggers():
    freezer, before = Freezer(), gc.get_freeze_count()
    with ExitStack() as triggers:
        for _ in range(500):
            triggers.enter_context(freezer)
        assert gc.get_freeze_count() <= before
        for _ in range(250):
            triggers.enter_context(freezer)
        assert gc.get_freeze_count() > before
    assert gc.get_freeze_count() == 0


@pytest.mark.parametrize("they_change", [True, False])
def test_a_triggerer_that_stays_crowded_still_frees_its_garbage(they_change):
    freezer, cycle = Freezer(), Cycle()
    is_alive = weakref.ref(cycle)
    with ExitStack() as triggers:
        for _ in range(1250):
            triggers.enter_context(freezer)
        del cycle
        gc.collect()
        assert is_alive()
        for _ in range(3000 if they_change else 0):
            with freezer:
                pass
        for _ in range(0 if they_change else 1250 * 1001):
            freezer.step()
        assert not is_alive()
