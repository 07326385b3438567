"""Imports SkyPilot and Ray once on a head node, and runs each command from `warm_client` in a fork."""

import gc
import importlib
import marshal
import os
import runpy
import signal
import socket
import sys
import traceback

from .warm_client import SOCKET

_PRELOADED = ("sky", "sky.jobs.utils", "sky.serve.serve_utils", "sky.skylet.log_lib", "ray.scripts.scripts")


def run(arguments):
    """Do as `python` would with these arguments, and return the exit code."""
    try:
        if arguments[0] == "-c":
            sys.argv = ["-c"]
            exec(compile(arguments[1], "<string>", "exec"), {"__name__": "__main__"})
        elif arguments[0] == "-m":
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as ended:
        if isinstance(ended.code, int | None):
            return (ended.code or 0) % 256
        print(ended.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve(client):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, descriptor in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    arguments, environment, folder = marshal.loads(client.makefile("rb").read())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    client.sendall(bytes([run(arguments)]))


def main():
    listener = socket.create_server(SOCKET, family=socket.AF_UNIX, backlog=128)
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as client:
            if os.fork() == 0:
                try:
                    listener.close()
                    serve(client)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
