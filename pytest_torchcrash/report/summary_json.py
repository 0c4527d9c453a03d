"""The object that `torchcrash explain --json` prints."""

import json

from pytest_torchcrash.diagnosis import Diagnosis

VERSION = 1


def render(diagnosis: Diagnosis) -> str:
    failure = diagnosis.failure
    summary = {
        "version": VERSION,
        "outcome": None if diagnosis.outcome == "unknown" else diagnosis.outcome,
        "signal": failure.signal if failure else None,
        "role": failure.role if failure else None,
        "rank": failure.process.rank if failure else None,
        "signature": diagnosis.signature,
        "depth": (failure.native.depth or None) if failure else None,
        "mode": diagnosis.mode.id if diagnosis.mode else None,
        "simulated": diagnosis.record.environment.simulated,
        "candidates": [
            {"id": each.mode.id, "confidence": each.confidence, "evidence": each.evidence}
            for each in diagnosis.candidates
        ],
        "native": [
            {"function": frame.function, "module": frame.library}
            for frame in (failure.native.frames if failure else ())
        ],
        "python": [
            {"file": frame.file, "line": frame.line, "function": frame.function}
            for frame in (failure.python.frames if failure else ())
        ],
    }
    return json.dumps(summary, indent=2)
