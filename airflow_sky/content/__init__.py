"""Describes what a task is made of, for the cache, for pools and for services."""
