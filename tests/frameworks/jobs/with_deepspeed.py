"""Two ranks of DeepSpeed's engine, under its launcher of two levels."""

import deepspeed
import torch
import work

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
deepspeed.init_distributed("gloo")
model = torch.nn.Linear(4, 1)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
    config={"train_batch_size": 4},
)
for number in range(work.STEPS):
    work.step(number, may_fail=engine.global_rank == 1)
    engine.backward(engine(torch.ones(2, 4)).sum())
    engine.step()
torch.distributed.destroy_process_group()
