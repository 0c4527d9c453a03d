"""The commands that rerun a job leave its files alone, or refuse to run it."""

import json
import sys

import pytest

from support import ROOT, TORCHCRASH, call, torchcrash, write

RESTRICTED = ROOT / "tests/runs/containment/restricted.py"
SAVES_AND_CRASHES = """
    import os
    print(end="step 0", file=open("last.ckpt", "w"), flush=True)
    if open(os.path.abspath("last.ckpt")).read() == "step 0":
        os.abort()
"""
PROBE = ("probe", "--json", "--", sys.executable, "train.py")
REDUCE = ("reduce", "--out", "small.py", "--", sys.executable, "train.py")
BISECT = ("bisect", "--old=1", "--new=2", "--index=.", "train.py")


@pytest.fixture
def checkpoint(tmp_path):
    write(tmp_path / "train.py", SAVES_AND_CRASHES)
    return write(tmp_path / "last.ckpt", "trained")


def without(forbidden, folder, *words):
    return call(sys.executable, RESTRICTED, forbidden, TORCHCRASH, *words, cwd=folder)


@pytest.mark.parametrize("forbidden", ["namespaces", "namespaces,landlock"])
def test_a_job_is_probed_as_under_dockers_defaults(tmp_path, checkpoint, forbidden):
    done = without(forbidden, tmp_path, *PROBE)
    assert (done.returncode, json.loads(done.stdout)["failed"]) == (0, 2)
    assert checkpoint.read_text() == "trained"


@pytest.mark.parametrize(
    ("forbidden", "words", "why"),
    [
        ("seccomp", PROBE, "the kernel refused a seccomp filter"),
        ("ptrace", REDUCE, "ptrace was denied"),
        ("seccomp,ptrace", BISECT, "ptrace was denied"),
    ],
)
def test_where_nothing_can_contain_it_the_job_is_not_run(
    tmp_path, checkpoint, forbidden, words, why
):
    done = without(f"namespaces,landlock,{forbidden}", tmp_path, *words)
    assert (done.returncode, checkpoint.read_text()) == (2, "trained")
    assert why in done.stderr
    assert "Give --uncontained" in done.stderr


def test_uncontained_the_jobs_writes_last(tmp_path, checkpoint):
    done = torchcrash("probe", "--uncontained", *PROBE[1:], cwd=tmp_path)
    assert (done.returncode, checkpoint.read_text()) == (0, "step 0")
