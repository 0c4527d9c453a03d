"""A pytest plugin that runs each script of the suite bare, right after the suite has run it."""

import os
import subprocess
import sys
import tempfile
import time

import pytest

from pytest_torchcrash.catalog import scripts

seconds = {"bare": 0.0, "hangs": 0.0}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    began = time.perf_counter()
    done = yield
    if item.result.outcome == "hang":
        seconds["hangs"] += time.perf_counter() - began
    elif item.result.outcome:
        seconds["bare"] += run_bare(item.reportinfo()[0])
    return done


def run_bare(path):
    nproc = scripts.load(path).settings.nproc
    launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={nproc}"] * bool(nproc)
    command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", sys.executable, *launcher, path]
    with tempfile.TemporaryDirectory() as scratch:  # as in the suite, no cache is warm
        began = time.perf_counter()
        variables = os.environ | {"TMPDIR": scratch}
        subprocess.run(command, cwd=scratch, env=variables, capture_output=True)
        return time.perf_counter() - began


def pytest_unconfigure():
    print(f"TURNS {seconds['bare']} {seconds['hangs']}")
