"""The debug log, which `torchcrash -v` shows."""

import logging
from collections.abc import Callable
from types import TracebackType
from typing import TextIO

log = logging.getLogger("torchcrash")

_FORMAT = "torchcrash debug %(asctime)s.%(msecs)03d %(module)s:%(lineno)d: %(message)s"


class _OneLine(logging.Formatter):
    """Messages quote the job's output, which must not act on the terminal."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        super().__init__(_FORMAT, "%H:%M:%S")
        self._redact = redact

    def format(self, record: logging.LogRecord) -> str:
        return self._redact(super().format(record)).encode("unicode_escape").decode()


def show(stream: TextIO, redact: Callable[[str], str]) -> None:
    """Call `redaction.show_debug_log`, which gives it the means to redact."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_OneLine(redact))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)


def is_shown() -> bool:
    return bool(log.handlers)


def ignored(error: BaseException) -> None:
    """Note an exception that the caller has caught and will not report."""
    log.debug("ignored %s: %s", type(error).__name__, error, stacklevel=2)


class ignoring:
    """Like `contextlib.suppress`, but the exception is noted in the log."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        if not isinstance(error, self._kinds):
            return False
        log.debug("ignored %s: %s", type(error).__name__, error, stacklevel=2)
        return True
