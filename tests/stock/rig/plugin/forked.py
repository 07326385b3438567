"""Imported by the fork server, to give each request worker a session of its own.

Linux shares the CPU between sessions, so a server that is all one session would starve beside the nodes.
"""

import os

_FORK_SERVER = os.getpid()

os.register_at_fork(after_in_child=lambda: os.getppid() == _FORK_SERVER and os.setsid())
