"""Which strings name files, without waiting for a file system that hangs."""

import os
import threading
from collections.abc import Collection

from pytest_torchcrash import debug
from pytest_torchcrash.capture.stacks.image import ProcessImage

_SECONDS = 0.25
_stuck: list[threading.Thread] = []


def among(paths: Collection[str], image: ProcessImage) -> set[str]:
    """A job may hang because its network file system does. While that lasts, none is found."""
    if not paths or any(thread.is_alive() for thread in _stuck):
        return set()
    found: list[str] = []

    def look() -> None:
        for path in paths:
            start = image.root if path.startswith("/") else f"{image.directory}/"
            if os.path.isfile(start + path):
                found.append(path)

    looking = threading.Thread(target=look, daemon=True)
    with debug.ignoring(RuntimeError):  # the job may have used up the limit on threads
        looking.start()
        looking.join(_SECONDS)
    if looking.is_alive():
        _stuck[:] = [looking]
    return set(found)
