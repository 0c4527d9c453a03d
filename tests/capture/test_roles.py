"""Ranks and workers under the real launchers."""

import sys

import pytest

from pytest_torchcrash.diagnosis import diagnose
from pytest_torchcrash.report import terminal

from support import capture, has_frame, names, supervise, write

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
DATA = """
    import ctypes, os, torch
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 16
        def __getitem__(self, index):
            worker = torch.utils.data.get_worker_info()
            if worker and worker.id == 1 and os.environ.get("LOCAL_RANK", "1") == "1":
                ctypes.string_at(0)
            return torch.ones(1)
"""
LIGHTNING = f"""{DATA}
    import pytorch_lightning as pl
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
        def training_step(self, batch, index):
            if not WORKERS and self.global_rank == 1:
                ctypes.string_at(0)
            return (self.weight * batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
    WORKERS = int(os.environ["WORKERS"])
    start = "fork" if WORKERS else None
    loader = torch.utils.data.DataLoader(Data(), num_workers=WORKERS, multiprocessing_context=start)
    pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True).fit(
        Model(), loader
    )
"""


def who(failure):
    return failure.role, failure.process.rank, failure.worker


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_workers_fault_is_seen_behind_torchs_handler(tmp_path, method):
    source = f"""{DATA}
    if __name__ == "__main__":
        list(torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="{method}"))
    """
    diagnosis = diagnose(capture(tmp_path, source))
    failure = diagnosis.failure
    assert who(failure) == ("worker", None, 1)
    assert (failure.process.death.code, failure.process.death.address) == ("SEGV_MAPERR", 0)
    assert "strlen" in names(failure.native)[0]
    assert names(failure.python)[1].endswith("__getitem__")
    assert ("main", "exited") in [(item.process.role, item.fate) for item in diagnosis.collateral]


def test_a_lightning_ddp_rank_is_named(tmp_path):
    record = capture(tmp_path, LIGHTNING, variables=LOOPBACK | {"WORKERS": "0"})
    diagnosis = diagnose(record)
    assert who(diagnosis.failure) == ("rank", 1, None)
    assert names(diagnosis.failure.python)[1].endswith("training_step")
    assert (record.processes[0].role, record.processes[0].rank) == ("main", 0)
    assert record.processes[0] in [item.process for item in diagnosis.collateral]


def test_a_worker_of_a_lightning_rank_carries_its_rank(tmp_path):
    diagnosis = diagnose(capture(tmp_path, LIGHTNING, variables=LOOPBACK | {"WORKERS": "2"}))
    assert who(diagnosis.failure) == ("worker", 1, 1)
    assert terminal.render(diagnosis).startswith("CRASH  DataLoader worker 1 of rank 1 (pid ")


def test_launcher_sigterm_is_collateral(tmp_path):
    source = """
        import ctypes, os, pathlib, time
        if os.environ["RANK"] == "0":
            pathlib.Path("ready").touch()
            time.sleep(1000)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        ctypes.string_at(0)
    """
    launcher = (sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2")
    local = ("--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1")
    diagnosis = diagnose(supervise(tmp_path, *launcher, *local, write(tmp_path / "v.py", source)))
    assert who(diagnosis.failure) == ("rank", 1, None)
    fates = [
        (item.process.rank, item.fate, item.by and item.by.role) for item in diagnosis.collateral
    ]
    assert fates == [(0, "ended", "main"), (None, "exited", None)]


def test_in_a_hang_the_rank_that_the_others_wait_for_is_named(tmp_path):
    source = """
        import os, threading, torch
        import torch.distributed as dist
        def train(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            if rank == 1:
                os.read(os.pipe()[0], 1)
            dist.all_reduce(torch.ones(1))
        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """
    diagnosis = diagnose(capture(tmp_path, source, variables=LOOPBACK, idle=2))
    assert (diagnosis.outcome, *who(diagnosis.failure)) == ("hang", "rank", 1, None)
    (waiting,) = [process for process in diagnosis.record.processes if process.rank == 0]
    assert has_frame(waiting.threads[0].native, "c10d::")
