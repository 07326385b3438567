"""``max_run_cost``: one budget for all the jobs of a DAG run."""
