import os
import signal
import subprocess
import sys

import pytest

from pytest_torchcrash.catalog import modes
from pytest_torchcrash.record import store

from support import TORCHCRASH, call, torchcrash, write

CORES = sorted(os.sched_getaffinity(0))
needs_two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


def test_a_repeat_gives_the_rate_and_ends_as_the_first_failure(tmp_path):
    flaky = "echo >>count; test $(( $(wc -l <count) % 3 )) = 2 && kill -SEGV $$; true"
    done = torchcrash("run", "--repeat", "6", "--", "sh", "-c", flaky, cwd=tmp_path)
    assert done.returncode == -signal.SIGSEGV
    assert "2 of 6 runs failed: 33% (95% interval 4.3% to 78%)" in done.stderr
    assert done.stderr.count("CRASH") == 1
    assert len(store.find(tmp_path)) == 6


def test_a_repeat_without_failures_exits_0_and_says_what_it_rules_out(tmp_path):
    done = torchcrash("run", "--repeat", "20", "--", "true", cwd=tmp_path)
    assert (done.returncode, "rules out a rate above 17%" in done.stderr) == (0, True)


@needs_two_cores
def test_crashes_that_keep_to_one_core_point_at_the_machine(tmp_path):
    command = ("taskset", "-c", CORES[1], "sh", "-c", "kill -SEGV $$")
    done = torchcrash("run", "--repeat", "6", "--", *command, cwd=tmp_path)
    assert f"All 6 crashes were on core {CORES[1]} of {len(CORES)}" in done.stderr


def test_an_interrupted_repeat_counts_the_finished_runs_only(tmp_path):
    third_waits = "echo >>count; test $(wc -l <count) = 3 && echo ready && exec sleep 1000; true"
    with subprocess.Popen(
        [TORCHCRASH, "run", "--repeat", "9", "--", "sh", "-c", third_waits],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        job.stdout.readline()
        job.terminate()
        assert "0 of 2 runs failed" in job.communicate()[1]
    assert job.returncode == -signal.SIGTERM


@needs_two_cores
def test_the_soak_names_a_core_that_disagrees_and_one_that_crashes(tmp_path):
    faulty = f"""
        import os, sys, torch
        def product(left, right):
            if os.sched_getaffinity(0) == {{{CORES[1]}}}:
                os.abort()
            return torch.mm(left, right) + (os.sched_getaffinity(0) == {{{CORES[0]}}})
        torch.Tensor.__matmul__ = product
        exec(open(sys.argv[1]).read())
    """
    soak = modes.bundled_folder() / "smoke/soak.py"
    done = call(sys.executable, write(tmp_path / "faulty.py", faulty), soak, cwd=tmp_path)
    assert done.stdout.splitlines()[:2] == [
        f"core {CORES[0]} disagrees",
        f"core {CORES[1]} crashes with SIGABRT",
    ]
    assert (done.returncode, done.stderr.splitlines()[-1]) == (
        1,
        f"Suspect: core {CORES[0]}, core {CORES[1]}",
    )
