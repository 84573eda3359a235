"""Runs a script in two processes under ``torchrun``, on the loopback interface alone."""

import os
import subprocess
import sys

import pytest

from helpers.paths import ROOT, TESTS


def torchrun(script, *args):
    """What the processes print."""
    if sys.platform == "win32":
        pytest.skip("the loopback interface has no fixed name on Windows")
    options = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    command = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    folders = [str(ROOT), str(TESTS), os.environ.get("PYTHONPATH")]
    settings = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
    }
    done = subprocess.run(
        [*command, "--local-addr=127.0.0.1", script, *args],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
