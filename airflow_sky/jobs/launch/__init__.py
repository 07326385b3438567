"""Launches exactly one job for a task, and stops it when it is no longer wanted."""
