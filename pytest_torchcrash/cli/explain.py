"""`torchcrash explain`"""

from pathlib import Path

import click

from pytest_torchcrash.diagnosis import diagnose
from pytest_torchcrash.report import summary_json, terminal
from pytest_torchcrash.study import inputs


@click.command()
@click.argument("path", type=click.Path(path_type=Path, readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print one object about the first failure.")
def explain(path: Path, as_json: bool) -> None:
    """Say who died first, of what, where and why.

    PATH is a record.json, or a folder with records in it. Of several records, each failure is
    shown, and --json describes the latest.
    """
    diagnoses = [(diagnose(record), file) for record, file in inputs.load(path)]
    shown = [pair for pair in diagnoses if pair[0].outcome != "pass"] or diagnoses[-1:]
    if as_json:
        click.echo(summary_json.render(shown[-1][0]))
    else:
        click.echo("\n\n".join(terminal.render(*pair) for pair in shown))
