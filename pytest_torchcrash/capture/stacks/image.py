"""A process as the stack readers see it: registers, mappings and readable memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pytest_torchcrash.capture.linux.procfs import Region
from pytest_torchcrash.capture.stacks.memory import Memory
from pytest_torchcrash.capture.stacks.processors.interface import Processor, Registers
from pytest_torchcrash.pausing import Pause, no_pause

__all__ = ["ProcessImage", "Region"]


@dataclass(frozen=True)
class ProcessImage:
    """`threads` has every thread by its id, with its registers where they are known.

    `files` gives the paths to try for the file that a region maps. `processor` is None if we cannot
    unwind its native stacks. The readers call `pause` every few milliseconds of their work, or more
    often, so that the caller can do its own meanwhile. We reach the process's `root` and its
    working `directory` by those paths.
    """

    pid: int
    threads: Mapping[int, Registers | None]
    regions: Sequence[Region]
    memory: Memory
    files: Callable[[Region], Sequence[str]]
    processor: Processor | None
    pause: Pause = no_pause
    root: str = ""
    directory: str = "."
