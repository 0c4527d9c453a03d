"""Two ranks of DDP, under `accelerate launch`."""

import torch
import work
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
for number in range(work.STEPS):
    work.step(number, may_fail=accelerator.process_index == 1)
    optimizer.zero_grad()
    accelerator.backward(model(torch.ones(2, 4)).sum())
    optimizer.step()
accelerator.end_training()
