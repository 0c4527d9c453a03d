"""A fresh pytest for one test: a marked one, or one that has crashed after others had run.

The pytest that asked for it reports the test. So this one prints nothing, writes no report, and
passes the test's reports to its journal alone.
"""

import contextlib
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from pytest_torchcrash.plugin.inner import journal, plugins, stored_reports
from pytest_torchcrash.plugin.inner.cuda_check import CudaCheck
from pytest_torchcrash.plugin.inner.journal import JournalWriter
from pytest_torchcrash.plugin.inner.plan import OnlyTest

# The outer run's command line is ours too. These parts of it are the outer run's alone.
_OVERRIDES: dict[str, object] = {
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "numprocesses", "pastebin", "deselect")),
    **dict.fromkeys(("cacheclear", "distload", "json_report", "pyargs", "usepdb", "trace"), False),
    **plugins.WITHOUT_CACHE,
    "dist": "no",
    "tx": [],
    "keyword": "",
    "markexpr": "",
    "log_file": os.devnull,
    "no_summary": True,
}
_OUTER_PLUGINS = ("rerunfailures", "timeout", "pytest_timeout", "lfplugin", "nfplugin")


def _within_file(nodeid: object) -> str:
    """The part before this depends on the paths in the command line."""
    return str(nodeid).partition("::")[2]


class OneTest:
    """Lightning starts its other ranks with our command line. Those have no `writer`."""

    def __init__(self, test: OnlyTest, folder: Path, writer: JournalWriter | None) -> None:
        self._test, self._folder, self._journal = test, folder, writer
        self._cuda = CudaCheck(writer) if writer and not test.marked else contextlib.nullcontext()
        self._silence = contextlib.ExitStack()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_OVERRIDES, basetemp=str(self._folder / f"tmp-{os.getpid()}"))
        config.args = [self._test.file]
        with self._silence:
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, object, object]:
        manager = session.config.pluginmanager
        for name in filter(manager.has_plugin, _OUTER_PLUGINS):
            manager.unregister(name=name)
        self._silence.enter_context(plugins.silent_terminal(session.config))
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        wanted = _within_file(self._test.nodeid)
        names = (wanted, wanted.rpartition("@")[0])  # before 3.9, xdist adds the name of a group
        chosen = [item for name in names for item in items if _within_file(item.nodeid) == name]
        result = yield
        items[:] = chosen[:1]
        if self._journal:
            self._journal.write(journal.Collected([str(item.nodeid) for item in items]))
        if not chosen:
            print("A fresh pytest did not collect it. Is its id the same in each run?", flush=True)
        return result

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext, flush=True)

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr, file=sys.stderr, flush=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        runtestprotocol(item, log=False)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        with self._cuda:
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._journal:
            self._journal.write(journal.Reported(stored_reports.encode(item.config, report)))
        return report
