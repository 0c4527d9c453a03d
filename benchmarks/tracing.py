"""What tracing costs: `python benchmarks/tracing.py`, on an idle machine."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 5
WORK = """
import json, os, signal, threading, time

def thread():
    started = threading.Thread()
    started.start()
    started.join()

def fork():
    os.waitpid(os.fork() or os._exit(0), 0)

def own_signal():
    signal.raise_signal(signal.SIGALRM)

def seconds(action, times):
    began = time.perf_counter()
    for _ in range(times):
        action()
    return (time.perf_counter() - began) / times

signal.signal(signal.SIGALRM, lambda *_: None)
costs = {action.__name__: seconds(action, 500) for action in (thread, fork, own_signal)}

import torch

def training():
    for batch in torch.utils.data.DataLoader(samples, batch_size=64, num_workers=2):
        model(batch).sum().backward()

model, samples = torch.nn.Linear(512, 512), torch.randn(20_000, 512)
print(json.dumps(costs | {"epoch": seconds(training, 3)}))
"""


def main():
    with tempfile.TemporaryDirectory() as out:
        traced = [Path(sys.executable).with_name("torchcrash"), "run", "--out", out, "--"]
        samples = {"plain": [], "traced": []}
        for _ in range(ROUNDS):
            for name, prefix in (("plain", []), ("traced", traced)):
                printed = subprocess.check_output([*prefix, sys.executable, "-c", WORK])
                samples[name].append(json.loads(printed))
    for action in samples["plain"][0]:
        medians = (statistics.median(run[action] for run in runs) for runs in samples.values())
        print(
            "{:12} plain {:9.3f} ms   traced {:9.3f} ms".format(action, *(1e3 * m for m in medians))
        )


if __name__ == "__main__":
    main()
