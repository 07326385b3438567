"""Has the module that the rig's variable names imported just after `sky` is. A .pth file imports this one."""

import importlib
import os

from sky_sandbox.after_import import after

from .layout import RIG_VAR

after("sky")(lambda sky: importlib.import_module(f".{os.environ[RIG_VAR]}", __package__))
