"""Copies a job's log into the task's log, and takes the job's result out of it."""
