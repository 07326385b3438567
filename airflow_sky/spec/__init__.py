"""Private: from a user's task file and overrides to what is sent to SkyPilot. No Airflow, and no network."""
