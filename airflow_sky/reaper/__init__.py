"""Finds and stops the jobs, clusters and pools that have outlived their tasks."""
