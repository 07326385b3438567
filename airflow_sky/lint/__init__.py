"""Checks the tasks of a folder of DAGs with no server and no database, by the code that runs before a launch."""
