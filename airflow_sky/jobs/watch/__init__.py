"""Waits until a job has ended, and works out its outcome."""
