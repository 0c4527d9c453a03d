"""`torchcrash compare`"""

import sys
from pathlib import Path

import click

from pytest_torchcrash.cli import options
from pytest_torchcrash.cli.messages import say, show, show_json
from pytest_torchcrash.report.terminal import comparison
from pytest_torchcrash.suite import pairing


@click.command(short_help="Say what changed between two runs.")
@click.argument("old", type=options.PATH)
@click.argument("new", type=options.PATH)
@click.option("--json", "as_json", is_flag=True, help="Print one object with both tables.")
def compare(old: Path, new: Path, as_json: bool) -> None:
    """Say what changed between two runs, and what differs in their environments.

    OLD and NEW are each a results.json, a record, a folder of either, or text with the output of
    collect_env. Exits 1 if a script regressed, changed, or ran before and is skipped now.
    """
    pairings = pairing.of_paths(old, new)
    scripts = [each for paired in pairings for each in paired.scripts.values()]
    if as_json:
        show_json(comparison.as_json(pairings))
    else:
        show(comparison.render(pairings))
    if as_json and any(each.mixes_simulation for each in scripts):
        say(comparison.MIXED)
    sys.exit(any(each.fails for each in scripts))
