"""Private: what hooks, triggers and tasks need from Airflow: arguments, settings, secrets and the XCom record."""
