"""How a shell has started its child."""

import signal

from pytest_torchcrash.capture.linux import procfs
from pytest_torchcrash.knowledge import launchers


def is_in_background(child: int, parent: int) -> bool | None:
    """A script's `&` makes a command ignore Ctrl-C. None if its parent does so too, or may."""
    if procfs.ignores(procfs.status(parent), signal.SIGINT) is not False:
        return None
    status = procfs.status(child)
    if procfs.ignores(status, signal.SIGINT):
        return True
    # One that has set its own handler for Ctrl-C still ignores SIGQUIT. So does bash, always, and
    # so does the whole job if we were started that way.
    is_shell = launchers.is_shell(procfs.program(child))
    is_inherited = signal.getsignal(signal.SIGQUIT) == signal.SIG_IGN
    return bool(procfs.ignores(status, signal.SIGQUIT)) and not (is_shell or is_inherited)
