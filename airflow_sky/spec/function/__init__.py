"""Turns a call of a Python function into a job's ``run``, with the code, values and files that it uses."""
