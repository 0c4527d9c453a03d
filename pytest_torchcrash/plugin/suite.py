"""One suite run: its targets, its results and its summary, with or without xdist."""

import contextlib
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import pytest

from pytest_torchcrash import files
from pytest_torchcrash.capture import isolated
from pytest_torchcrash.errors import TorchcrashError
from pytest_torchcrash.plugin import options as option_reader
from pytest_torchcrash.plugin.collection import Collection
from pytest_torchcrash.plugin.item import SETTING, ScriptItem, Setting
from pytest_torchcrash.plugin.options import Options, shown
from pytest_torchcrash.plugin.targets import Targets
from pytest_torchcrash.report import comparison, summary, text
from pytest_torchcrash.study import changes, enrich, results
from pytest_torchcrash.study.bench import Bench
from pytest_torchcrash.study.results import Result, Results

_BENCHES = "torchcrash_benches"
_BASELINE = "torchcrash_baseline"
_RESULT = "torchcrash_result"
# How much of pytest-timeout's limit to keep back for taking stacks and ending the tree.
_RESERVE_SHARE, _MAX_RESERVE = 0.25, 10.0


@contextlib.contextmanager
def _as_usage_errors() -> Iterator[None]:
    try:
        yield
    except TorchcrashError as error:
        raise pytest.UsageError(text.inert(str(error))) from None


def install(config: pytest.Config) -> None:
    with _as_usage_errors():
        options = option_reader.read(config)
    config.pluginmanager.register(Suite(config, options), "torchcrash-suite")


def _baseline(path: Path, labels: Iterable[str]) -> Results:
    baseline = results.load(path)
    try:
        for label in labels:
            changes.counterpart(label, baseline.targets)
    except TorchcrashError as error:
        raise TorchcrashError(f"{path}: {error}") from None
    return baseline


class Suite:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config, self._options = config, options
        self._is_worker = hasattr(config, "workerinput")
        self._benches: dict[str, Bench] = {}
        self._baseline: Results | None = None
        self._results: dict[str, Result] = {}
        self._complaints: list[str] = []

    @pytest.hookimpl(tryfirst=True)  # before xdist starts its workers
    def pytest_sessionstart(self) -> None:
        config, options = self._config, self._options
        config.pluginmanager.register(Collection(config, options), "torchcrash-collection")
        config.pluginmanager.register(targets := Targets(config, options), "torchcrash-targets")
        if self._is_worker:
            sent = getattr(config, "workerinput")  # noqa: B009
            self._benches = msgspec.json.decode(sent[_BENCHES], type=dict[str, Bench])
            self._baseline = msgspec.json.decode(sent[_BASELINE], type=Results | None)
        elif not config.getoption("collectonly"):
            with _as_usage_errors():
                isolated.require_linux()
                if options.baseline:
                    self._baseline = _baseline(options.baseline, options.pythons)
                files.writable_folder(options.out)
                self._benches = targets.prepare()
        config.stash[SETTING] = Setting(options, self._benches, self._baseline)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_BENCHES] = msgspec.json.encode(self._benches)
        node.workerinput[_BASELINE] = msgspec.json.encode(self._baseline)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """Keep pytest-timeout's limit ourselves: its timer would leave no stacks."""
        if not isinstance(item, ScriptItem):
            return None
        reserve = min(settings.timeout * _RESERVE_SHARE, _MAX_RESERVE)
        item.deadline = time.monotonic() + settings.timeout - reserve
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, ScriptItem) and item.result and report.when == "call":
            setattr(report, _RESULT, msgspec.json.encode(item.result).decode())
            if report.skipped and isinstance(report.longrepr, tuple):
                report.longrepr = (item.result.id, 1, report.longrepr[2])  # not our own line
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if sent := getattr(report, _RESULT, None):
            result = msgspec.json.decode(sent, type=Result)
            self._results[f"{result.id} {result.target}"] = result

    def _gathered(self) -> Results:
        targets = {label: each.target for label, each in self._benches.items()}
        return results.gather(targets, self._results.values())

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._is_worker or not self._results:
            return
        if all(result.status == "skipped" for result in self._results.values()):
            self._complaints.append("Every script was skipped, so this run checked nothing.")
            session.exitstatus = session.exitstatus or pytest.ExitCode.NO_TESTS_COLLECTED
        try:
            results.save(self._gathered(), self._options.out)
        except TorchcrashError as error:
            self._complaints.append(str(error))
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._is_worker or not self._results:
            return
        terminalreporter.section("torchcrash")
        gathered = self._gathered()
        lines = summary.lines(gathered, self._options.cuda == "simulate")
        if self._baseline:
            lines += [*comparison.of_suite(self._baseline, gathered), ""]
        for line in lines:
            terminalreporter.line(line, red="FAILED" in line)
        out = shown(self._options.out, self._config.invocation_params.dir)
        terminalreporter.line(text.one_line(f"Records and {results.RESULTS_FILE} are in {out}"))
        for complaint in self._complaints:
            terminalreporter.line(text.inert(complaint), red=True)

    def pytest_unconfigure(self) -> None:
        """collect_env is slow, so it comes when everything has been printed."""
        for label, each in ({} if self._is_worker else self._benches).items():
            folders = [
                self._options.out / result.record
                for result in self._results.values()
                if result.target == label and result.record and result.status != "passed"
            ]
            if folders:
                with contextlib.suppress(TorchcrashError, KeyboardInterrupt):
                    enrich.add_collect_env(each.python, folders)
