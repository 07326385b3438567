"""What runs inside a job: the steps that move its files, and the call of a ``@task.sky`` function. It is not public.

The job has no Airflow, and maybe another Python. So these modules need only the standard library of Python 3.8 to be
imported, and import each other relatively.
"""
