"""A trial on submitit's local executor. Its output and its result go into files."""

import tempfile

import submitit
import work


def trial():
    for number in range(work.STEPS):
        work.step(number, may_fail=True)


executor = submitit.AutoExecutor(folder=tempfile.mkdtemp(), cluster="local")
executor.update_parameters(timeout_min=10)
executor.submit(trial).result()
