# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# gpus = 1
# [[tool.torchcrash.expect]]
# outcome = "error"
# role = "worker"
# output = "Cannot re-initialize CUDA"
# ///
"""A forked DataLoader worker cannot move its samples to the GPU."""

import torch


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.ones(2).cuda()  # runs in the worker


model = torch.nn.Linear(2, 1).cuda()  # the parent has initialised CUDA
for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
    print(batch.cuda().shape)
