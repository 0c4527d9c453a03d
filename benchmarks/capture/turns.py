"""A pytest plugin that runs each script of the suite bare, right beside the suite's own run.

Whichever goes first pays for cold caches, so they take turns at that.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time

import pytest

from pytest_torchcrash.catalog import scripts

seconds = {"bare": 0.0, "left out": 0.0}
bare_first = itertools.cycle([False, True, True, False])  # not in step with repro and twin


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    path = item.reportinfo()[0]
    settings = scripts.load(path).settings
    may_not_end = settings.gpus or any("hang" in row.outcomes for row in settings.expect)
    began = time.perf_counter()
    bare = run_bare(path) if not may_not_end and next(bare_first) else None
    done = yield
    if item.result.outcome in ("hang", None):
        seconds["left out"] += time.perf_counter() - began
    else:
        seconds["bare"] += bare or run_bare(path)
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
    print(f"TURNS {seconds['bare']} {seconds['left out']}")
