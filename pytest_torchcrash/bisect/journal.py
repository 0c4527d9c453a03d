"""What a bisect has seen so far, saved after each release so that it can resume."""

from pathlib import Path

import msgspec

from pytest_torchcrash import debug, files
from pytest_torchcrash.bisect.search import ReleaseRuns
from pytest_torchcrash.record import store

_FILE = "bisect.json"


class _Saved(msgspec.Struct):
    question: str
    sightings: dict[str, ReleaseRuns]


class SavedSteps:
    """`question` is a digest of all that the answers depend on. Those to another are ignored."""

    def __init__(self, folder: Path, question: str) -> None:
        self._path = store.claim(folder) / _FILE
        self._saved = _Saved(question, {})
        # A damaged journal costs only time: every step can be taken again.
        with debug.ignoring(OSError, ValueError, RecursionError, msgspec.DecodeError):
            saved = msgspec.json.decode(self._path.read_bytes(), type=_Saved)
            if saved.question == question:
                self._saved = saved

    def get(self, version: str) -> ReleaseRuns:
        return self._saved.sightings.get(version, ReleaseRuns(version))

    def add(self, tried: ReleaseRuns) -> None:
        self._saved.sightings[tried.version] = tried
        files.write_atomically(self._path, msgspec.json.encode(self._saved), private=True)
