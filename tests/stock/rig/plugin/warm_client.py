"""Stands in for a node's Python. It hands SkyPilot's short commands to `warm_server`, and the rest to a real one.

Each short command would spend seconds on its imports. Drivers, log readers, skylets and Ray's daemons are not short.
"""

import marshal
import os
import socket
import sys
import time

SOCKET = "/tmp/warm.sock"


def is_short(arguments):
    match arguments:
        case ["-c", code]:
            return "sky" in code and "tail_logs" not in code and "stream_" not in code
        case ["-m", "sky.skylet.attempt_skylet"] | [_, "status" | "stop", *_]:
            return True
    return False


def wait_if_held(command):
    """Wait while a test's hold file has a part of this command in it, and tell the test so."""
    hold = os.environ["RIG_HOLD"]
    try:
        with open(hold) as file:
            part = file.read()
    except FileNotFoundError:
        return
    if part and part in command:
        open(f"{hold}.reached", "a").close()
        while os.path.exists(hold):
            time.sleep(0.2)


def hand_over(arguments):
    """Have the server run a short command, and exit as it does. Return if the command is left to this process."""
    arguments = arguments[1:] if arguments[:1] == ["-u"] else arguments
    with socket.socket(socket.AF_UNIX) as server:
        if is_short(arguments) and server.connect_ex(SOCKET) == 0:
            socket.send_fds(server, [b"."], [0, 1, 2])
            server.sendall(marshal.dumps((arguments, dict(os.environ), os.getcwd())))
            server.shutdown(socket.SHUT_WR)
            os._exit((server.recv(1) or b"\x01")[0])


def main():
    wait_if_held(" ".join(sys.argv))
    hand_over(sys.argv[1:])
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
