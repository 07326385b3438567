"""The store, as Airflow uses it: a job's inputs, its outputs and its results. `remote` has the node's side."""
