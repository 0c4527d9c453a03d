"""What a report is about: diagnosed runs and a suite's table, redacted once for every format."""

import dataclasses
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_torchcrash import redaction
from pytest_torchcrash.catalog.modes import Mode, reading_order
from pytest_torchcrash.diagnosis import Diagnosis, diagnose, diagnose_job, with_any_crash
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


class Scope(enum.Enum):
    """What a report on several runs is about. The runs that have no bearing on it stay out."""

    ONE_FAILURE = enum.auto()
    EVERY_FAILURE = enum.auto()


@dataclass(frozen=True)
class ReportedRun:
    """`result` is the suite's judgement of the run. `number` counts from 1, the earliest first."""

    number: int
    name: str
    diagnosis: Diagnosis
    result: ScriptResult | None
    output: str
    probing: ProbeResult | None = None
    leader: int | None = None  # which source has its job's first failure, if that is another host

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
    left_out: int = 0  # runs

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
                run.leader is not None,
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
    sources: Sequence[ReportInput],
    results: Results | None,
    redact: bool = True,
    scope: Scope | None = None,
) -> Contents:
    """Without a `scope`, it is about all of `sources`."""
    results = results or Results(0, {}, [])
    # Diagnosed first: redaction takes out words that rules need, and may give two hosts one name.
    runs = _diagnosed(sources, results)
    chosen = _within(scope, runs) if scope else runs
    folders = [sources[run.number - 1].folder for run in chosen]
    evidence = [
        (run.diagnosis, folder, run.output, run.probing)
        for run, folder in zip(chosen, folders, strict=True)
    ]
    content = evidence, list(results.targets.items()), results.scripts
    if redact:
        content, removed = redaction.redact(content)
    else:
        content, removed = redaction.unredacted(content), None
    evidence, targets, shown = content
    # Joined by what they were called before: redaction may give two things one name.
    pairs = list(zip(results.scripts, shown, strict=True))
    judged = {original.record: result for original, result in pairs}
    by_folder: dict[str | None, ReportedRun] = {}
    every: list[ReportedRun] = []
    for at, (diagnosis, folder, output, probing) in enumerate(evidence):
        result = judged.get(folders[at])
        name = result.id if result else folder or _name(diagnosis.record)
        run = ReportedRun(at + 1, name, diagnosis, result, output, probing, chosen[at].leader)
        every.append(run)
        by_folder[folders[at]] = run
    labels = list(results.targets)
    rows: dict[str, ScriptRow] = {}
    for original, result in sorted(pairs, key=lambda pair: reading_order(pair[0].id)):
        row = rows.setdefault(original.id, ScriptRow(result.id, [None] * len(labels)))
        row.cells[labels.index(original.target)] = Cell(result, by_folder.get(original.record))
    simulated = {result.target for result in results.scripts if result.simulated}
    columns = [
        Column(name, target, label in simulated)
        for label, (name, target) in zip(labels, targets, strict=True)
    ]
    return Contents(every, columns, list(rows.values()), removed, len(runs) - len(chosen))


def _diagnosed(sources: Sequence[ReportInput], results: Results) -> list[ReportedRun]:
    """One for each source, not yet named or redacted."""
    found = [diagnose(each.record, each.modes) for each in sources]
    summarizer, leaders = Summarizer(), dict[int, int]()
    hosts = [summarizer.of(each.record, at) for at, each in enumerate(sources)] if found[1:] else []
    for job in jobs.group(hosts):
        if len(job) > 1:
            modes = sources[job[0].number].modes
            chosen, diagnosis = diagnose_job(job, lambda at: sources[at].record, modes)
            found[chosen] = diagnosis
            leaders |= {each.number: chosen + 1 for each in job if each.number != chosen}
    judged = {each.record: each for each in results.scripts}
    runs = []
    for at, source in enumerate(sources):
        # A report of a job that passed is wanted for the crash that it survived.
        diagnosis, result = _about_crash(found[at]), judged.get(source.folder)
        output = source.output or diagnosis.record.output
        run = ReportedRun(at + 1, "", diagnosis, result, output, source.probing, leaders.get(at))
        runs.append(run)
    return runs


def _within(scope: Scope, runs: list[ReportedRun]) -> list[ReportedRun]:
    """The failures, the other runs of their commands, and the other hosts of those jobs."""
    first = Contents(runs, [], [], None).by_interest[0]
    subjects = [first, *filter(first.is_reduced_from, runs)]
    if scope is Scope.EVERY_FAILURE:
        subjects += [run for run in runs if run.has_failed or run.result]
    elif first.result:  # a suite's failures belong together
        subjects += [run for run in runs if run.result and (run.has_failed or run.is_unexpected)]
    commands = {(run.record.command, run.record.directory) for run in subjects}
    wanted_jobs = {
        run.leader or run.number
        for run in runs
        if (run.record.command, run.record.directory) in commands
    }
    return [run for run in runs if (run.leader or run.number) in wanted_jobs]


def _about_crash(diagnosis: Diagnosis) -> Diagnosis:
    crash = with_any_crash(diagnosis)
    return crash if crash is diagnosis else dataclasses.replace(crash, earlier=diagnosis.earlier)


def _name(record: Record) -> str:
    path = record.script.path if record.script else next(iter(record.command), "")
    return path.replace("\\", "/").rpartition("/")[2] or "run"
