"""A suite run as plain text: a mismatch, and the summary."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_torchcrash.report import phrases, terminal, text
from pytest_torchcrash.study.bench import Bench
from pytest_torchcrash.study.results import Result
from pytest_torchcrash.study.verdict import Verdict

_OUTPUT_LINES = 15
_MAX_CELL = 60
_STATUS = {"passed": "ok", "failed": "FAILED", "skipped": "skipped", "unconfirmed": "unconfirmed"}


def mismatch(script_id: str, verdict: Verdict, folder: Path, rerun: str) -> str:
    record = verdict.diagnosis.record
    simulated = " (simulated CUDA)" if record.environment.simulated else ""
    rows = [("", "expected", "actual", "")] + [
        (
            key,
            text.one_line(expected, _MAX_CELL),
            text.one_line(actual, _MAX_CELL),
            "" if holds else "<- differs",
        )
        for key, expected, actual, holds in verdict.checks
    ]
    lines = [f"{text.one_line(script_id)} {verdict.change}{simulated}", ""]
    lines += [f"  {line}" for line in text.table(rows)]
    lines += ["", terminal.render(verdict.diagnosis, folder), ""]
    if output := text.last_lines(record.output, _OUTPUT_LINES):
        lines += ["The output ends:", *(f"  | {line}".rstrip() for line in output), ""]
    return "\n".join([*lines, "Rerun this script:", f"  {text.inert(rerun)}"])


def summary(benches: Mapping[str, Bench], results: Sequence[Result]) -> list[str]:
    """For each target, a line that names it and a table of what each script did."""
    lines = []
    for label, bench in benches.items():
        own = sorted((each for each in results if each.target == label), key=_reading_order)
        name = f"{label}: " if len(benches) > 1 else ""
        lines.append(text.one_line(name + phrases.target_line(bench.target, bench.simulates)))
        rows = [(_STATUS[each.status], text.one_line(each.id), _what(each)) for each in own]
        lines += [*(f"  {line}" for line in text.table(rows)), ""]
    return lines


def _reading_order(result: Result) -> tuple[str, bool, str]:
    folder, _, name = result.id.rpartition("/")
    return folder, name.startswith("fixed"), name


def _what(result: Result) -> str:
    reason = text.one_line(result.reason or "", 100)
    if result.outcome is None:
        return reason
    words = [result.outcome, result.signal, result.role and f"in {result.role}"]
    words += ["(simulated)" if result.simulated else None, reason and f"<- {reason}"]
    return " ".join(filter(None, words))
