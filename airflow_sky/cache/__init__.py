"""The cache: a job's key, and the earlier successes that are filed under it in the store."""
