"""`torchcrash modes`"""

import click

from pytest_torchcrash.catalog import modes as catalog
from pytest_torchcrash.diagnosis.modes import rules
from pytest_torchcrash.report.terminal import catalogue


@click.command()
@click.argument("mode_id", metavar="[ID]", required=False)
def modes(mode_id: str | None) -> None:
    """List the known failure modes, or describe one."""
    rules.check(catalog.known())
    click.echo(
        catalogue.page(catalog.named(mode_id)) if mode_id else catalogue.index(catalog.known())
    )
