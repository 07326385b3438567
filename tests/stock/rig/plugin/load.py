"""Has `internals` imported just after `sky` is. A .pth file imports this in every interpreter of the rig."""

import importlib

from sky_sandbox.after_import import after

after("sky")(lambda sky: importlib.import_module(".internals", __package__))
