"""Waits for a condition on jobs or pools, for sensors and asset watchers. Nothing here changes a job."""
