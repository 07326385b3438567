"""What tasks and triggers need from Airflow: arguments, settings, secrets, credentials, its id and a task's record."""
