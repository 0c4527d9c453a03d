"""The checkout's set-up: `pytest --torchcrash` runs repros/ once, plain `pytest` runs tests/."""

from pathlib import Path

TESTS = Path(__file__).parent / "tests"


def pytest_ignore_collect(collection_path, config):
    # Our tests all speak of torchcrash, and importing them needs the extra `dev`.
    return (config.getoption("torchcrash") and TESTS in collection_path.parents) or None
