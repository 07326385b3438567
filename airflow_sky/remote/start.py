"""Unpacks a function's call, and starts it in the Python that it asks for."""

from __future__ import annotations

import json
import os
import sys
import zipfile
from pathlib import Path

# The arguments are the call's folder, and the scratch folder of the steps around it.
COMMAND = "import sys; sys.path.append(sys.argv[1] + '/code.zip'); from _airflow_sky.{} import main; main()"


def main() -> None:
    folder = Path(sys.argv[1])
    with zipfile.ZipFile(folder / "call.zip") as archive:
        for name in archive.namelist():
            os.chmod(archive.extract(name, folder), 0o755)  # an included file may be a script
    for fetched in Path(sys.argv[2], "given").glob("*") if sys.argv[2] else ():
        (folder / "given").mkdir(exist_ok=True)
        fetched.replace(folder / "given" / fetched.name)
    wanted = json.loads((folder / "environment.json").read_text())
    if any(wanted.values()):
        from .packages import environment

        programs = environment(**wanted)
        if programs:
            os.environ["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
            os.execv(programs / "python", [str(programs / "python"), "-c", COMMAND.format("call"), *sys.argv[1:]])
    from .call import main as call

    call()
