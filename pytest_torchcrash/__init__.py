"""Find out which process of a PyTorch job died first, of what, and where.

The public interface is the names here, the pytest options, marker and fixture, the `torchcrash`
command, and the files that they write. The modules of this package are internal.
"""

TYPE_CHECKING = False  # not from typing: every pytest run and every wrapped job imports this
if TYPE_CHECKING:
    from pytest_torchcrash.api import Diagnosis, Result, Runner, run
    from pytest_torchcrash.errors import TorchcrashError

__version__ = "0.2.0"
__all__ = ["Diagnosis", "Result", "Runner", "TorchcrashError", "run"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pytest_torchcrash import api

        return getattr(api, name)
