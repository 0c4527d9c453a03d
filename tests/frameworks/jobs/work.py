"""The step that every job takes. $CASE says whether it fails, and how."""

import ctypes
import os
import threading
import time

STEPS = 28
LOUD_STEPS = 12  # the rest print nothing
FAILING_STEP = 2


def step(number, may_fail):
    if may_fail and number == FAILING_STEP:
        fail(os.environ["CASE"])
    time.sleep(1)
    if number < LOUD_STEPS:
        print("step", number, flush=True)


def fail(case):
    if case == "crash":
        ctypes.string_at(0)
    if case == "exception":
        raise ValueError("the loss diverged")
    if case == "hang":
        threading.Event().wait()
