"""The pages in Airflow's web UI. All of it is private."""
