"""Adding the text of each line to Python frames, so that a record reads without the code."""

import functools
from pathlib import Path

from msgspec.structs import replace

from pytest_torchcrash import files
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.record.model import Thread
from pytest_torchcrash.record.stack import PythonFrame

_LIMIT_MIB = 4
_MAX_LINE = 200


@functools.lru_cache(maxsize=64)
def _lines(path: Path) -> list[str]:
    try:
        return files.read_text(path, _LIMIT_MIB).split("\n")
    except (TorchcrashError, ValueError):
        return []


def annotate(thread: Thread, directory: str) -> Thread:
    def with_source(frame: PythonFrame) -> PythonFrame:
        lines = _lines(Path(directory, frame.file))
        if frame.line is None or frame.line > len(lines):
            return frame
        return replace(frame, source=lines[frame.line - 1].strip()[:_MAX_LINE] or None)

    return replace(thread, python=thread.python.map(with_source))
