"""Reading run folders, and running `mink` in processes of its own."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors.torch import load_file

MINK = [sys.executable, "-m", "mink"]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def read_json(path):
    return json.loads(Path(path).read_text())


def history(folder):
    return list(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))


def curve(folder):
    """The columns that do not depend on the clock."""
    return [(row["step"], row["loss"], row["lr"], row["val_miou"]) for row in history(folder)]


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def same_weights(first, second):
    ours, theirs = weights(first), weights(second)
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


@contextmanager
def started(*command, **environment):
    """In a process group of its own, as a terminal or a scheduler would start it. Nothing of it outlives the block."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def ended(process):
    out, err = process.communicate(timeout=600)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*command, **environment):
    with started(*command, **environment) as process:
        return ended(process)


def wait_for_step(process, folder, step):
    deadline = time.monotonic() + 600
    while not Path(folder, "metrics.csv").exists() or not any(int(row["step"]) >= step for row in history(folder)):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)
