"""xdist's controller under `--torchcrash-all`.

xdist replaces a worker that has crashed, and fails its test. This adds the diagnosis, and sees to
it that the run goes on to its end.
"""

from collections.abc import Generator
from typing import Any

import pytest

from pytest_torchcrash.plugin.inner import questions, stored_reports
from pytest_torchcrash.plugin.inner.plan import WORKER_INPUT, Crash
from pytest_torchcrash.plugin.inner.questions import SupervisorLine


class Workers:
    def __init__(self, config: pytest.Config, line: SupervisorLine) -> None:
        self._config, self._supervisor = config, line
        self._collectors: dict[str, str] = {}
        self._crashes: dict[Any, Crash] = {}  # by worker, until they are reported
        self._logged: dict[Any, list[pytest.TestReport]] = {}  # of each worker's current test

    @property
    def _controller(self) -> Any:
        return self._config.pluginmanager.get_plugin("dsession")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[WORKER_INPUT] = list(self._collectors.items())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        worker = getattr(report, "node", None)
        self._logged[worker] = [] if report.when == "teardown" else [report]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        crash = error and self._supervisor.ask(questions.WorkerCrash(node.gateway.id))
        if not isinstance(crash, Crash):
            return
        is_new = crash.kind == "test" or crash.nodeid not in dict(node.workerinput[WORKER_INPUT])
        if crash.kind != "session" and is_new and self._config.option.maxworkerrestart is None:
            self._controller._failed_nodes_count -= 1  # the limit is for a run that gets nowhere
        if crash.kind == "collector":
            account = self._collectors.setdefault(crash.nodeid, crash.account)
            report = pytest.CollectReport(crash.nodeid, "failed", account, [])
            self._controller.worker_collectreport(node, report)  # it logs equal reports once
            return
        self._crashes[node] = crash
        if crash.kind == "test" and (nodeid := self._take_back_scopes(node)):
            self._controller.handle_crashitem(nodeid, node)

    def _take_back_scopes(self, node: Any) -> str | None:
        """A scheduler by scope would run the crashed test again, for ever. Returns that test."""
        scheduler = self._controller.sched
        scopes = getattr(scheduler, "assigned_work", {}).get(node, {})
        crashed = None
        for scope, tests in scopes.items():
            left = [nodeid for nodeid, is_done in tests.items() if not is_done]
            if left and crashed is None:
                crashed = left.pop(0)
            if left:
                scheduler.workqueue[scope] = dict.fromkeys(left, False)
        scopes.clear()
        return crashed

    @pytest.hookimpl(optionalhook=True, wrapper=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> Generator[None, Any, Any]:
        """xdist logs one `report`, so that becomes the last of those that complete the test."""
        result = yield  # pytest-rerunfailures may ask for another attempt
        node = report.node
        if not (crash := self._crashes.pop(node, None)):
            return result
        reports = stored_reports.of_crash(
            crash._replace(nodeid=crashitem), self._logged.get(node, [])
        )
        for each in reports:
            vars(each)["node"] = node
            if each.failed:
                each.outcome = report.outcome
                self._controller._handlefailures(each)  # for --maxfail
        for each in reports[:-1]:
            self._config.hook.pytest_runtest_logreport(report=each)
        vars(report).update(vars(reports[-1]))
        return result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            # No test was running. Each worker that took the place of another may have had the same.
            for crash in {each.nodeid: each for each in self._crashes.values()}.values():
                session.testscollected += 1
                stored_reports.log(self._config.hook, stored_reports.of_crash(crash))
