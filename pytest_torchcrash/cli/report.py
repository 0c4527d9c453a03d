"""`torchcrash report`"""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import click

from pytest_torchcrash import files
from pytest_torchcrash.cli.speech import say
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.report import archive, progress, subject, text, wording
from pytest_torchcrash.report.markdown import bug_report
from pytest_torchcrash.report.subject import Source, Subject
from pytest_torchcrash.study import inputs, results

_MARKDOWN, _PAGE, _ZIP = ".md", ".html", ".zip"


@click.command()
@click.argument("path", type=click.Path(path_type=Path, readable=False, allow_dash=True))
@click.option(
    "--out",
    type=click.Path(path_type=Path, readable=False),
    required=True,
    metavar="FILE",
    help="Ends in .md to paste, .zip to attach or .html to browse.",
)
@click.option(
    "--for",
    "form",
    type=click.Choice(list(bug_report.FORMS), case_sensitive=False),
    default=bug_report.DEFAULT_FORM,
    show_default=True,
    help="Whose form and size limit the Markdown follows.",
)
@click.option("--no-redact", is_flag=True, help="Keep names, addresses and secrets in.")
def report(path: Path, out: Path, form: str, no_redact: bool) -> None:
    """Write a bug report, with names, addresses and secrets taken out.

    PATH is whatever `explain` takes, or a suite's results.json. Of several records, the Markdown
    describes the latest failure, and the zip and the page hold them all.
    """
    suffix = out.suffix.lower()
    _check(path, out, suffix)
    with progress.status(f"Reading {path}") as tell:
        about = _read(path, suffix == _ZIP, not no_redact, tell)
        tell(f"Writing {out}")
        data, cut = _render(about, suffix, form)
        files.write_atomically(out, data)
    which = ""
    if suffix == _MARKDOWN and len(about.runs) > 1:
        which = f", about {about.by_interest[0].name} (of {len(about.runs)} runs)"
    say(text.one_line(f"Wrote {out}{which}", 10_000))
    if suffix != _PAGE:
        say(f"Title: {wording.title(about.by_interest[0])}")
    if cut:
        say(f"Cut to fit: {', '.join(cut)}.")
    say(f"{about.redaction} Read it before you share it.")


def _check(path: Path, out: Path, suffix: str) -> None:
    """Before the slow part, and before standard input is used up."""
    if suffix not in (_MARKDOWN, _PAGE, _ZIP):
        raise TorchcrashError(f"{out}: the name must end in {_MARKDOWN}, {_PAGE} or {_ZIP}.")
    with contextlib.suppress(OSError, ValueError):
        given = os.fstat(sys.stdin.fileno()) if str(path) == "-" else path.stat()
        if os.path.samestat(given, out.stat()):
            raise TorchcrashError(f"{out}: that is the input. Give --out another name.")
    if os.path.exists(out) and not os.path.isfile(out):
        raise TorchcrashError(f"{out}: cannot write it: it is not a regular file.")
    files.writable_folder(out.parent)


def _read(path: Path, with_output: bool, redact: bool, tell: Callable[[str], None]) -> Subject:
    if path.name == results.RESULTS_FILE and os.path.isfile(path):
        path = path.parent
    loaded = inputs.load(path)
    is_folder = os.path.isdir(path) and str(path) != "-"
    is_suite = is_folder and os.path.isfile(results.locate(path))
    sources = []
    for record, file in loaded:
        folder = file.parent.relative_to(path).as_posix() if file and is_folder else "."
        output = archive.whole_output(file, len(loaded)) if with_output else None
        sources.append(Source(record, "" if folder == "." else files.encodable(folder), output))
    tell(f"{'Redacting' if redact else 'Diagnosing'} {len(loaded)} run{'s' * (len(loaded) > 1)}")
    return subject.prepare(sources, results.load(path) if is_suite else None, redact)


def _render(about: Subject, suffix: str, form: str) -> tuple[bytes, tuple[str, ...]]:
    if suffix == _ZIP:
        return archive.render(about, form)
    if suffix == _PAGE:
        from pytest_torchcrash.report import page  # Jinja2 would slow every command's start

        return page.render(about).encode(), ()
    markdown, cut = bug_report.render(about, form)
    return markdown.encode(), cut
