# /// script
# dependencies = ["torch"]
# [tool.torchcrash]
# gpus = 1
# ///
"""The dataset stays on the CPU, and the training process moves each batch."""

import torch


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.ones(2)


model = torch.nn.Linear(2, 1).cuda()  # the parent has initialised CUDA
for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
    print(batch.cuda().shape)
