"""``@task.sky``. Airflow finds it through the provider, so there is nothing to import from here."""

__all__: list[str] = []
