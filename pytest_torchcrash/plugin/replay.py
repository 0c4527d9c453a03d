"""The reports of a test that ran in another process, shown as if it had run in this one."""

from collections.abc import Sequence

import pytest


class Replay:
    def __init__(self, reports: Sequence[pytest.TestReport] = ()) -> None:
        self._reports = reports

    @property
    def is_whole(self) -> bool:
        return any(report.when == "teardown" for report in self._reports)

    @property
    def passed(self) -> bool:
        return all(report.passed for report in self._reports)

    @property
    def skipped(self) -> bool:
        return any(each.skipped and not hasattr(each, "wasxfail") for each in self._reports[-2:])

    @property
    def failure(self) -> str | None:
        return next((report.longreprtext for report in self._reports if report.failed), None)

    def onto(self, report: pytest.TestReport) -> None:
        """Our call phase reports the other process's setup and call, and any failed subtest."""
        is_teardown = report.when == "teardown"
        theirs = [each for each in self._reports if (each.when == "teardown") == is_teardown]
        if report.when == "setup" or not theirs:
            return
        chosen = next((each for each in reversed(theirs) if each.failed), theirs[-1])
        report.outcome, report.longrepr = chosen.outcome, chosen.longrepr
        if chosen.failed:
            report.when = chosen.when
        report.sections = list(chosen.sections)
        report.user_properties = list(chosen.user_properties)
        vars(report).pop("wasxfail", None)
        if hasattr(chosen, "wasxfail"):
            report.wasxfail = chosen.wasxfail
