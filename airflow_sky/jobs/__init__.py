"""Private: what a job is, and how it is launched once and watched to its end. Nothing here knows of Airflow."""
