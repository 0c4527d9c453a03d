"""The pytest plugin's entry. It declares the options, and loads the rest only when asked."""

from pathlib import Path

import pytest

_CUDA_HELP = (
    "with too few GPUs, 'auto' skips a script and 'require' fails it; 'simulate' runs it on a"
    " simulated CUDA runtime (default: auto)"
)
_OUT_HELP = "where records and results.json go (default: torchcrash-results)"
_PYTHON_HELP = "the interpreter under test; repeat for several (default: the one running pytest)"
_SWITCH_HELP = (
    "run repro scripts and nothing else: those under the paths given or, with no path, the bundled"
    " suite and the project's own"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchcrash", "PyTorch crash repros (write values after '=')")
    group.addoption("--torchcrash", action="store_true", help=_SWITCH_HELP)
    group.addoption("--torchcrash-out", metavar="DIR", help=_OUT_HELP)
    group.addoption("--torchcrash-cuda", choices=("auto", "require", "simulate"), help=_CUDA_HELP)
    group.addoption("--torchcrash-python", metavar="PATH", action="append", help=_PYTHON_HELP)
    parser.addini("torchcrash", _SWITCH_HELP, type="bool", default=False)
    parser.addini("torchcrash_out", _OUT_HELP)
    parser.addini("torchcrash_cuda", _CUDA_HELP)
    parser.addini("torchcrash_python", _PYTHON_HELP, type="linelist")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "torchcrash: a repro script, run in a supervised process")
    try:
        switched_on = config.getoption("torchcrash") or config.getini("torchcrash")
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{config.inipath}: torchcrash must be true or false.") from error
    if switched_on:
        from pytest_torchcrash.plugin.suite import install

        install(config)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> None:
    # Pytest imports any file that it is given, and a repro would take it down.
    named = file_path.suffix == ".py" and parent.session.isinitpath(file_path)
    if named and not parent.config.pluginmanager.has_plugin("torchcrash-suite"):
        from pytest_torchcrash.catalog.scripts import is_script

        if is_script(file_path):
            raise pytest.UsageError(f"{file_path} is a repro script. Run it with --torchcrash.")
