"""The `torchcrash` command."""

import io
import sys
from typing import Any

import click

from pytest_torchcrash import __version__
from pytest_torchcrash.cli.bisect import bisect
from pytest_torchcrash.cli.compare import compare
from pytest_torchcrash.cli.envs import envs
from pytest_torchcrash.cli.explain import explain
from pytest_torchcrash.cli.modes import modes
from pytest_torchcrash.cli.run import run
from pytest_torchcrash.cli.speech import fail
from pytest_torchcrash.errors import TorchcrashError

_BAD_INPUT = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")  # for a terminal without UTF-8
        try:
            return super().invoke(ctx)
        except TorchcrashError as error:
            fail(error, _BAD_INPUT)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="torchcrash")
def main() -> None:
    """Find out which process of a PyTorch job died first, of what, and where."""


for _command in (run, explain, compare, bisect, envs, modes):
    main.add_command(_command)
