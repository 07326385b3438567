"""Private: SkyPilot's wire protocols. Nothing here knows of Airflow."""
