"""What runs inside the job of a ``@task.sky`` function. Its files are sent as text, and it is not public.

The job has no Airflow, and maybe another Python. So these modules use the standard library of Python 3.8 alone, and
import each other relatively.
"""
