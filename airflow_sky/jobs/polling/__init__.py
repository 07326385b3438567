"""Decides when a job's status is read, and lets many tasks share one status request."""
