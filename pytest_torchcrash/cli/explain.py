"""`torchcrash explain`"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import click

from pytest_torchcrash import redaction
from pytest_torchcrash.capture import core
from pytest_torchcrash.catalog import modes
from pytest_torchcrash.cli.messages import say, show, show_json
from pytest_torchcrash.cli.options import choose_locals
from pytest_torchcrash.diagnosis import Diagnosis, diagnose, diagnose_job, with_any_crash
from pytest_torchcrash.diagnosis.modes import rules
from pytest_torchcrash.diagnosis.ranks import jobs
from pytest_torchcrash.diagnosis.ranks.jobs import HostSummary, Summarizer
from pytest_torchcrash.logs import loading
from pytest_torchcrash.logs.loading import Input, LoadOptions
from pytest_torchcrash.record import store
from pytest_torchcrash.report import describe, summary_json, terminal
from pytest_torchcrash.report.terminal import progress
from pytest_torchcrash.report.text import one_line


@click.command()
@click.argument("path", type=click.Path(path_type=Path, readable=False, allow_dash=True))
@click.option("--json", "as_json", is_flag=True, help="Print one object about the first failure.")
@click.option(
    "--locals", "with_locals", is_flag=True, help="Show all recorded variables whole, text too."
)
@click.option("--no-redact", is_flag=True, help="Keep names, addresses and secrets in.")
def explain(path: Path, as_json: bool, with_locals: bool, no_redact: bool) -> None:
    """Say who died first, of what, where and why.

    PATH is a log (gdb, a traceback, a job's whole output; also gzipped), a core file (also
    compressed), a record.json, a folder of records or of flight recorder dumps, a report's zip, or
    - for standard input. Of several jobs, each failure is shown, and --json describes the latest;
    of a paste's runs, the first. Exits 0 if PATH could be read, and 2 if not.
    """
    choose_locals(with_locals)  # for a core, whose variables are read now
    printer = _Printer(not no_redact, with_locals)
    rules.check(modes.known())
    skipped: list[str] = []
    options = LoadOptions(
        warn=skipped.append, patterns=modes.known_output_patterns, split=True, read_core=core.read
    )
    if path == loading.STDIN and sys.stdin and sys.stdin.isatty():
        say("Paste the log, then press Ctrl-D.")
        found = _jobs(loading.each(path, options))
    else:
        with progress.status(f"Reading {path}") as update:
            found = _jobs(loading.each(path, options._replace(progress=update)))
    for line in skipped:
        say(f"torchcrash: {one_line(line, 10_000)}")
    if found[0].line:
        _show_runs(found, as_json, printer)
        return
    failed = [each for each in found if each.diagnosis.outcome != "pass"]
    troubled = [each for each in found if each in failed or with_any_crash(each.diagnosis).failure]
    if as_json:
        printer.show_json([(failed or troubled or found)[-1].diagnosis])
        return
    shown, latest = troubled or found[-1:], found[-1]
    told = [printer.render(each.diagnosis, each.file, dated=True) for each in shown]
    if shown[-1] is not latest:
        began = describe.date(latest.diagnosis.record.began or "an unknown date")
        told.append(one_line(f"The latest run passed. It began on {began}."))
    printer.show(told)


@dataclass(eq=False)
class _Explained:
    diagnosis: Diagnosis
    file: Path | None
    line: int | None = None


@dataclass(frozen=True)
class _Printer:
    redacts: bool
    with_locals: bool

    def render(self, diagnosis: Diagnosis, file: Path | None = None, dated: bool = False) -> str:
        if self.redacts:
            return terminal.render(diagnosis, file, dated, self.with_locals)
        return terminal.as_it_is(redaction.unredacted(diagnosis, self.with_locals), file, dated)

    def show(self, paragraphs: Iterable[str]) -> None:
        write = show if self.redacts else click.echo
        write("\n\n".join(paragraphs))

    def show_json(self, runs: list[Diagnosis]) -> None:
        if self.redacts:
            runs = redaction.for_printing(runs)
        write = show_json if self.redacts else click.echo
        write(summary_json.render(runs[0], runs[1:]))


def _show_runs(runs: list[_Explained], as_json: bool, printer: _Printer) -> None:
    """Those of one paste. Whoever began a thread had the first."""
    if as_json:
        printer.show_json([each.diagnosis for each in runs])
        return
    told = (
        f"Run {number} of {len(runs)}, from line {each.line}:\n{printer.render(each.diagnosis)}"
        for number, each in enumerate(runs, 1)
    )
    printer.show(told)


def _jobs(inputs: Iterable[Input]) -> list[_Explained]:
    """The earliest first. A thousand hosts' records do not fit in memory, so some are reread."""
    summarizer, hosts = Summarizer(), list[HostSummary]()
    sources: list[Input | Path] = []
    found = []
    for each in inputs:
        if each.line:
            found.append(_Explained(diagnose(each.record), None, each.line))
            continue
        hosts.append(summarizer.of(each.record, len(hosts)))
        sources.append(each.file if each.file and sources else each)

    def source(number: int) -> Input:
        kept = sources[number]
        return Input(store.load(kept), kept) if isinstance(kept, Path) else kept

    for job in jobs.group(hosts):
        number, diagnosis = diagnose_job(job, lambda number: source(number).record)
        kept = sources[number]
        found.append(_Explained(diagnosis, kept if isinstance(kept, Path) else kept.file))
    return found
