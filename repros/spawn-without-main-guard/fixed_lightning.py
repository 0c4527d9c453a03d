# /// script
# dependencies = ["torch", "pytorch-lightning"]
# [tool.torchcrash]
# needs = ["every-gpu", "distributed"]
# ///
"""The guard keeps the children, which import this file, from launching again."""

import os

import pytorch_lightning as pl
import torch


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch, index):
        return (self.weight * batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    accelerator = "cuda" if torch.cuda.device_count() >= 2 else "cpu"
    # Lightning 1.9 picks ddp_spawn by itself for two devices.
    trainer = pl.Trainer(
        accelerator=accelerator, devices=2, strategy="ddp_spawn", max_steps=1, logger=False
    )
    trainer.fit(Model(), torch.utils.data.DataLoader([0, 1]))


if __name__ == "__main__":
    main()
