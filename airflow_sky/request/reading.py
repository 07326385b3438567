"""Arguments that only some states of a try need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Reading(Generic[T]):
    """Reads arguments at once, and keeps an error until they are needed.

    Airflow renders a task again when it resumes, perhaps to something else. What the task has already sent must not
    depend on that. A retry too has first to decide what becomes of an earlier try's job.
    """

    def __init__(self, read: Callable[[], T]) -> None:
        self.error: Exception | None = None
        try:
            self._value = read()
        except Exception as error:
            self.error = error

    def get(self) -> T:
        """Return what was read, or raise what is wrong with it."""
        if self.error:
            raise self.error
        return self._value
