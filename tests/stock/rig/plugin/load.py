"""Has `internals` imported just after `sky` is. A .pth file imports this in every interpreter of the rig."""

import importlib
import sys

from sky_sandbox import hooks

sys.meta_path.insert(0, hooks._Finder())
hooks.after("sky")(lambda sky: importlib.import_module(".internals", __package__))
