"""Two ranks of Ray Train. The driver waits for a controller, which polls them."""

import tempfile

import ray
import torch
import work
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def loop():
    for number in range(work.STEPS):
        work.step(number, may_fail=torch.distributed.get_rank() == 1)
        torch.distributed.all_reduce(torch.ones(2))


ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)
TorchTrainer(
    loop,
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=tempfile.mkdtemp()),
).fit()
