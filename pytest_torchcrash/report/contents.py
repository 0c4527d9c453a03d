"""What a report is about: diagnosed runs and a suite's table, redacted once for every format."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_torchcrash import redaction
from pytest_torchcrash.catalog.modes import Mode, reading_order
from pytest_torchcrash.diagnosis import Diagnosis, diagnose, diagnose_job, with_any_crash
from pytest_torchcrash.diagnosis.modes.rules import Rule
from pytest_torchcrash.diagnosis.ranks import jobs
from pytest_torchcrash.diagnosis.ranks.jobs import Summarizer
from pytest_torchcrash.probe.result import ProbeResult
from pytest_torchcrash.record.model import Record, Target
from pytest_torchcrash.reduce import REMARK
from pytest_torchcrash.suite.results import Results, ScriptResult


class ReportInput(NamedTuple):
    """`folder` is the record's, relative to what is reported on. `output` is the whole log.

    `modes` are those to diagnose against, by default the project's and the bundled ones.
    """

    record: Record
    folder: str = ""
    output: str | None = None
    modes: tuple[Mode, ...] | None = None
    probing: ProbeResult | None = None


@dataclass(frozen=True)
class ReportedRun:
    """`result` is the suite's judgement of the run. `number` counts from 1, the earliest first."""

    number: int
    name: str
    diagnosis: Diagnosis
    result: ScriptResult | None
    output: str
    probing: ProbeResult | None = None
    is_secondary: bool = False  # another host of its job has the first failure

    @property
    def record(self) -> Record:
        return self.diagnosis.record

    @property
    def has_failed(self) -> bool:
        return self.diagnosis.outcome in ("crash", "hang", "error")

    def is_reduced_from(self, other: "ReportedRun") -> bool:
        """Its header has the job's signature too, where the operator's caller makes that differ."""
        text, signature = self.record.script and self.record.script.text, other.diagnosis.signature
        if self.result or not (text and signature and REMARK in text):
            return False
        return signature == self.diagnosis.signature or signature in text

    @property
    def is_unexpected(self) -> bool:
        return self.result is not None and self.result.status in ("failed", "unconfirmed")


class Cell(NamedTuple):
    result: ScriptResult
    run: ReportedRun | None


class Column(NamedTuple):
    label: str
    target: Target
    simulated: bool


class ScriptRow(NamedTuple):
    id: str
    cells: list[Cell | None]


@dataclass(frozen=True)
class Contents:
    """`removed` has the kinds that redaction took out, and is None without redaction."""

    runs: list[ReportedRun]
    columns: list[Column]
    rows: list[ScriptRow]
    removed: tuple[str, ...] | None

    @property
    def by_interest(self) -> list[ReportedRun]:
        """What a suite did not expect, then other failures, then passes; the latest first.

        A script that `reduce` made of the first one's failure goes before it.
        """
        ordered = sorted(
            self.runs,
            key=lambda run: (
                not run.is_unexpected,
                not run.has_failed,
                run.is_secondary,
                -run.number,
            ),
        )
        reduced = next((run for run in ordered if run.is_reduced_from(ordered[0])), None)
        return sorted(ordered, key=lambda run: run is not reduced)

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in row.cells if cell]

    @property
    def count(self) -> str:
        failed = sum(run.has_failed for run in self.runs)
        return f"{failed} of {len(self.runs)} runs failed"

    @property
    def redaction(self) -> str:
        if self.removed is None:
            return "Not redacted."
        return f"Redacted: {'; '.join(self.removed) or 'nothing was found'}."


def prepare(
    sources: Sequence[ReportInput], results: Results | None, redact: bool = True
) -> Contents:
    results = results or Results(0, {}, [])
    # Diagnosed first: redaction takes out words that rules need, and may give two hosts one name.
    diagnoses, secondary = _diagnosed(sources)
    evidence = [
        (diagnosis, source.folder, source.output, source.probing)
        for diagnosis, source in zip(diagnoses, sources, strict=True)
    ]
    content = evidence, list(results.targets.items()), results.scripts
    removed = None
    if redact:
        content, removed = redaction.redact(content, opaque=(Mode, Rule))
    evidence, targets, shown = content
    # Joined by what they were called before: redaction may give two things one name.
    pairs = list(zip(results.scripts, shown, strict=True))
    judged = {original.record: result for original, result in pairs}
    runs: dict[str | None, ReportedRun] = {}
    every: list[ReportedRun] = []
    for at, (diagnosis, folder, output, probing) in enumerate(evidence):
        record, result = diagnosis.record, judged.get(sources[at].folder)
        name = result.id if result else folder or _name(record)
        output = output or record.output
        every.append(ReportedRun(at + 1, name, diagnosis, result, output, probing, at in secondary))
        runs[sources[at].folder] = every[-1]
    labels = list(results.targets)
    rows: dict[str, ScriptRow] = {}
    for original, result in sorted(pairs, key=lambda pair: reading_order(pair[0].id)):
        row = rows.setdefault(original.id, ScriptRow(result.id, [None] * len(labels)))
        row.cells[labels.index(original.target)] = Cell(result, runs.get(original.record))
    simulated = {result.target for result in results.scripts if result.simulated}
    columns = [
        Column(name, target, label in simulated)
        for label, (name, target) in zip(labels, targets, strict=True)
    ]
    return Contents(every, columns, list(rows.values()), removed)


def _diagnosed(sources: Sequence[ReportInput]) -> tuple[list[Diagnosis], set[int]]:
    """One for each source, and the positions of those whose job is told of under another."""
    found = [diagnose(each.record, each.modes) for each in sources]
    summarizer, secondary = Summarizer(), set()
    hosts = [summarizer.of(each.record, at) for at, each in enumerate(sources)] if found[1:] else []
    for job in jobs.group(hosts):
        if len(job) > 1:
            modes = sources[job[0].number].modes
            chosen, diagnosis = diagnose_job(job, lambda at: sources[at].record, modes)
            found[chosen] = diagnosis
            secondary |= {each.number for each in job} - {chosen}
    # A report of a job that passed is wanted for the crash that it survived.
    return [_about_crash(each) for each in found], secondary


def _about_crash(diagnosis: Diagnosis) -> Diagnosis:
    crash = with_any_crash(diagnosis)
    return crash if crash is diagnosis else dataclasses.replace(crash, earlier=diagnosis.earlier)


def _name(record: Record) -> str:
    path = record.script.path if record.script else next(iter(record.command), "")
    return path.replace("\\", "/").rpartition("/")[2] or "run"
