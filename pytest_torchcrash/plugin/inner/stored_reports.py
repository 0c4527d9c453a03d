"""Test reports that outlive their process, and those that a crashed one did not live to make."""

import functools
import itertools
import json
import marshal
from collections.abc import Iterable, Sequence
from typing import Any

import pytest

from pytest_torchcrash.plugin.inner.plan import Crash, When

_SUBTEST = "_subtest.context"
_PLAIN_TYPES = {str, int, float, bool, tuple, list, dict, type(None)}
# Bound like this, these are out of the reach of a test's mocks.
_marshal = functools.partial(marshal.dumps)
_dumps, _loads = functools.partial(json.dumps), functools.partial(json.loads)


def encode(config: pytest.Config, report: pytest.TestReport | pytest.CollectReport) -> bytes:
    """What a test has attached to the report, if it is not JSON, becomes text."""
    if type(report) is pytest.TestReport and not (report.longrepr or report.user_properties):
        # Most reports are this simple, and the hook would add a tenth to a quick test.
        data = {**vars(report), "nodeid": str(report.nodeid), "$report_type": "TestReport"}
        data.pop("_id", None)
        data.pop("node", None)
        if _PLAIN_TYPES.issuperset(map(type, data.values())):
            try:
                return _marshal(data)
            except ValueError:  # a plugin has put objects into a list
                pass
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    data.pop("node", None)  # xdist's worker
    return _marshal(_loads(_dumps(data, default=str, skipkeys=True)))


def decode(config: pytest.Config, stored: bytes) -> Any:
    data = marshal.loads(stored)
    # JSON has made lists of the tuples. For `longrepr`, that is a skip's place and reason.
    for key in ("location", "longrepr"):
        if isinstance(data.get(key), list):
            data[key] = tuple(data[key])
    for key in data.keys() & {"sections", "user_properties"}:
        data[key] = list(map(tuple, data[key]))
    report = config.hook.pytest_report_from_serializable(config=config, data=data)
    if _SUBTEST in data and report:  # pytest has quoted its labels once more
        object.__setattr__(report.context, "kwargs", data[_SUBTEST]["kwargs"])
    return report


def phase_and_outcome(stored: bytes) -> tuple[str, str]:
    data = marshal.loads(stored)
    return data["when"], data["outcome"]


def of_crash(crash: Crash, logged: Sequence[pytest.TestReport] = ()) -> list[pytest.TestReport]:
    """The reports that complete a test, of which those that were `logged` came before the crash."""
    phases: list[When] = [crash.when]
    if crash.when != "setup" and not logged:
        phases.insert(0, "setup")
    if crash.when != "teardown":
        phases.append("teardown")
    reports = []
    for when in phases:
        report = pytest.TestReport(crash.nodeid, crash.location, {}, "passed", None, when)
        if logged:
            report.keywords, report.sections = logged[-1].keywords, list(logged[-1].sections)
            report.user_properties += logged[-1].user_properties
        report.user_properties += crash.properties
        if when == crash.when:
            report.outcome, report.longrepr = "failed", crash.account
            report.duration = crash.duration
        reports.append(report)
    return reports


def log(hook: Any, reports: Iterable[pytest.TestReport]) -> None:
    for nodeid, of_one_test in itertools.groupby(reports, lambda report: report.nodeid):
        first, *others = of_one_test
        hook.pytest_runtest_logstart(nodeid=nodeid, location=first.location)
        for report in (first, *others):
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=nodeid, location=first.location)
