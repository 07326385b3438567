"""The documented names keep working."""

import re

from tests.support import reference
from tests.support.surface import SNAPSHOT, surface

LINES = SNAPSHOT.read_text().splitlines()


def test_nothing_is_broken():
    assert sorted(set(LINES) - set(surface())) == []


def test_what_is_added_is_in_the_snapshot():
    assert sorted(set(surface()) - set(LINES)) == [], "If these are meant to be public for good, run `make reference`."


def test_the_snapshot_has_only_names_that_the_manual_shows():
    manual = "".join(path.read_text() for path in (reference.PACKAGE.parent / "docs").rglob("*.md"))
    shown = set(re.findall(r"[\w-]+", manual))
    assert [line for line in LINES if re.findall(r"[\w-]+", re.split("[=)]", line)[0])[-1] not in shown] == []
