"""A healthy job: a small network, fed by two workers that start afresh in each epoch."""

import torch

torch.manual_seed(0)
torch.set_num_threads(1)
samples = torch.randn(16_384, 512)
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
for epoch in range(8):
    loader = torch.utils.data.DataLoader(
        samples, batch_size=256, num_workers=2, multiprocessing_context="fork"
    )
    for batch in loader:
        model(batch).sum().backward()
    print("epoch", epoch, flush=True)
