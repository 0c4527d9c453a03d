"""What `--torchcrash-all` costs a healthy test suite.

    python benchmarks/whole_suite.py [--runs N] [--suite NAME] [-- PYTEST-OPTIONS]

The budget is 1.1 times the CPU time of plain pytest, start-up included. The two commands take
turns, and the medians are shown.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = """
import torch

def train(width, batches):
    model = torch.nn.Sequential(
        torch.nn.Linear(32, width), torch.nn.ReLU(), torch.nn.Linear(width, 1)
    )
    optimizer = torch.optim.Adam(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
    return loss
"""
TORCH_TESTS = """
import pytest
import torch
from model import train

@pytest.mark.parametrize("width", range(16, 307))
def test_training(width):
    assert train(width, torch.randn(40, 16, 32)).isfinite()

@pytest.mark.parametrize("size", range(8, 17))
def test_loader(size):
    loader = torch.utils.data.DataLoader(torch.randn(256, 32), size, num_workers=2)
    assert train(16, loader).isfinite()
"""
EMPTY_TESTS = """
import pytest

@pytest.mark.parametrize("number", range(2000))
def test_nothing(number):
    pass
"""
ONE_TEST = "def test_one(): pass"
SUITES = {
    "torch": {"conftest.py": "import torch\n", "model.py": MODEL, "test_it.py": TORCH_TESTS},
    "torch-one": {"conftest.py": "import torch\n", "test_it.py": ONE_TEST},
    "empty": {"test_it.py": EMPTY_TESTS},
    "empty-one": {"test_it.py": ONE_TEST},
}
COMMANDS = {"plain": [], "--torchcrash-all": ["--torchcrash-all"]}


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(folder: str, options: list[str]) -> tuple[float, float]:
    wall, cpu = time.monotonic(), cpu_seconds()
    command = [sys.executable, "-m", "pytest", "-q", *options]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - wall, cpu_seconds() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--suite", choices=SUITES, default="torch")
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_args()
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in SUITES[arguments.suite].items():
            Path(folder, name).write_text(text)
        for _ in range(arguments.runs):
            for name, options in COMMANDS.items():
                times[name].append(measure(folder, [*options, *arguments.options]))
    medians = {
        name: [statistics.median(column) for column in zip(*runs, strict=True)]
        for name, runs in times.items()
    }
    for name, (wall, cpu) in medians.items():
        ratio = cpu / medians["plain"][1]
        print(f"{name:18}{wall:7.2f} s wall {cpu:7.2f} s CPU {ratio:6.2f}×")


if __name__ == "__main__":
    main()
