"""After a device-side assert or an illegal access, every CUDA call of the process fails.

Kernels run behind Python, so the error may come only to the next test. Waiting for the GPU at the
end of each test gives it to the right one. The process then exits, as a script would have.
"""

import os
import sys
import traceback
from collections.abc import Callable

import pytest

from pytest_torchcrash.plugin.inner.journal import JournalWriter

_OUTCOMES = (Exception, pytest.fail.Exception, pytest.skip.Exception)


class CudaCheck:
    """A context for one phase of a test."""

    def __init__(self, writer: JournalWriter) -> None:
        self._journal = writer
        self._torch: tuple[Callable[[], bool], Callable[[], None]] | None = None

    def find_torch(self) -> None:
        """Keep its functions from before a test could replace them with mocks."""
        if not self._torch and (cuda := sys.modules.get("torch.cuda")):
            functions = [vars(cuda).get(name) for name in ("is_initialized", "synchronize")]
            if all(getattr(each, "__module__", None) == "torch.cuda" for each in functions):
                self._torch = cuda.is_initialized, cuda.synchronize

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        if raised and not isinstance(raised, _OUTCOMES):
            return
        self.find_torch()
        # An error that does not last is reported once.
        if self._journal.is_open and self._error() and (lasting := self._error()):
            words = "".join(traceback.format_exception(raised or lasting))
            if raised and "CUDA" not in words:
                words += "".join(traceback.format_exception(lasting))
            self._journal.note(cuda_error=words)
            os._exit(1)

    def _error(self) -> Exception | None:
        if not self._torch:
            return None
        is_initialized, synchronize = self._torch
        try:
            if is_initialized():
                synchronize()
        except Exception as error:
            if "CUDA error" in str(error) and error.__traceback__:
                return error.with_traceback(error.__traceback__.tb_next)  # without this frame
        return None
