"""Leads a job's imports into its own home, where ``pip install -e`` or PYTHONPATH has named a folder of the real one.

Each Python that the job starts runs this file as ``sitecustomize``, with a call of `redirect` added. So it imports
nothing of ours, and suits any Python 3.
"""

import os
import sys


def in_own_home(path: str, homes: "list[str]", own: str) -> str:
    """Return the same place in the job's own home, for a path that starts with a name of the real home."""
    home = next((it for it in homes if (path + "/").startswith(it + "/")), None)
    return path if home is None or (path + "/").startswith(own + "/") else os.path.normpath(own + path[len(home) :])


def own_copy(path: str, homes: "list[str]", own: str) -> str:
    """Return the job's own copy of a file or a folder, or the same path if it has none."""
    copy = in_own_home(path, homes, own)
    is_there = os.path.exists(copy) or os.path.exists(copy + ".py")
    return copy if is_there and os.path.realpath(copy) == copy else path


def redirect(homes: "list[str]", own: str) -> None:
    """Change where this Python finds modules, and then run the ``sitecustomize`` that this one hides."""
    sys.path[:] = [own_copy(path, homes, own) for path in sys.path if path != os.path.dirname(__file__)]
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools' finder for one project
            places = getattr(module, "MAPPING", {})
            places.update({package: own_copy(path, homes, own) for package, path in places.items()})
    del sys.modules[__name__]
    __import__(__name__)  # Python ignores the error if there is none
