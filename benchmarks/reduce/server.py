"""The benchmark's cheap test. Runs in the target: imports torch once, and forks for each script.

It reads a path on each line, and answers with the exit status, the output and the CPU seconds.
"""

import contextlib
import json
import os
import resource
import runpy
import select
import signal
import sys
import tempfile
import traceback

import numpy  # noqa: F401
import torch._dynamo  # noqa: F401  (what an optimizer imports)

SECONDS = 6
LIMITS = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: 64 << 20, resource.RLIMIT_DATA: 6 << 30}


def become(path, scratch, output):
    os.setsid()
    os.chdir(scratch)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    for limit, value in LIMITS.items():
        resource.setrlimit(limit, (value, value))
    tempfile.tempdir, sys.argv = scratch, [path]
    status = 0
    try:
        runpy.run_path(path, run_name="__main__").clear()
    except BaseException:
        status = 1
        traceback.print_exc()
    finally:
        os._exit(status)


def run(path):
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        pid = os.fork() or become(path, scratch, output)
        handle = os.pidfd_open(pid)
        select.select([handle], [], [], SECONDS)
        os.close(handle)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        _, status, usage = os.wait4(pid, 0)
        output.seek(0)
        text = output.read(1 << 20).decode(errors="replace")
    return os.waitstatus_to_exitcode(status), text, usage.ru_utime + usage.ru_stime


for line in sys.stdin:
    print(json.dumps(run(line.rstrip("\n"))), flush=True)
