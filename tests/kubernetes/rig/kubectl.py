"""Runs kubectl against the rig."""

import subprocess

from tests.kubernetes.rig import layout


def kubectl(*arguments, check=True, input=None):
    command = [layout.BIN / "kubectl", f"--kubeconfig={layout.KUBECONFIG}", "--cache-dir=/run/kubectl", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, input=input, timeout=300, check=False)
    assert not (check and done.returncode), done.stderr
    return done.stdout
