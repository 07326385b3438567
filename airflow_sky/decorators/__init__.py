"""``@task.sky``, which Airflow adds to its own ``task``.

An editor cannot see what a provider adds there. So this module offers the same ``task`` object, with a declaration of
``task.sky`` for editors and type checkers: ``from airflow_sky.decorators import task``.
"""

from airflow_sky.decorators._typed import task

__all__ = ["task"]
