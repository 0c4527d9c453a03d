"""The checkout's set-up: `pytest --torchcrash` runs repros/ once, plain `pytest` runs tests/."""

pytest_plugins = ["pytester"]
