"""Forking a process that does one part of the relay's work."""

import os
from collections.abc import Callable, Collection

from pytest_torchcrash import debug


def fork(work: Callable[[], None], descriptors: Collection[int]) -> None:
    """It keeps only `descriptors`: the other ends of the rest may be waiting for their close."""
    if os.fork():
        return
    try:
        for number in set(map(int, os.listdir("/dev/fd"))) - set(descriptors):
            os.closerange(number, number + 1)
        work()
    except Exception as error:
        debug.ignored(error)
    finally:
        os._exit(0)
