"""Private: SkyPilot's wire protocols. Nothing here knows of Airflow."""

import logging

# httpx logs each request with its whole URL, which may hold a signature. Only Airflow 3 turns that off itself.
if not (_requests := logging.getLogger("httpx")).level:
    _requests.setLevel(logging.WARNING)
