"""Learns the tariff that explains households' electricity bills, from their meter readings."""

import argparse

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

HOUSEHOLDS = 16
HOURS = 24


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readings", type=int, default=30_000, help="in each month")
    parser.add_argument("--months", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=7)
    return parser.parse_args()


def make_months(months, readings):
    """Made-up data, in which the evening costs twice as much."""
    household = torch.randint(HOUSEHOLDS, (months, readings))
    hour = torch.randint(HOURS, (months, readings))
    cost = torch.where(hour >= 18, 0.4, 0.2)
    bills = torch.zeros(months, HOUSEHOLDS).scatter_add(1, household, cost)
    return TensorDataset(household, hour, bills)


class Meters(pl.LightningDataModule):
    def __init__(self, months, readings):
        super().__init__()
        self.months = months
        self.readings = readings

    def setup(self, stage):
        self.history = make_months(self.months, self.readings)
        self.held_out = make_months(1, self.readings // 100)

    def train_dataloader(self):
        return DataLoader(self.history, batch_size=None, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.held_out, batch_size=None)


class Tariff(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.price = nn.Parameter(torch.full((HOURS,), 0.3))

    def forward(self, household, hour):
        bills = torch.zeros(HOUSEHOLDS)
        for who, when in zip(household.tolist(), hour.tolist(), strict=True):
            bills[who] += self.price[when]
        return bills

    def training_step(self, batch, index):
        household, hour, paid = batch
        bills = self(household, hour)
        loss = nn.functional.smooth_l1_loss(bills, paid)
        self.log("loss", loss, batch_size=1)
        return {"loss": loss, "bills": bills}

    def validation_step(self, batch, index):
        household, hour, paid = batch
        error = (self(household, hour) - paid).abs().mean()
        self.log("error", error, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


class LargestBill(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        print(f"month {index}: the largest bill is {outputs['bills'].max():.2f}", flush=True)


def main():
    args = parse_args()
    pl.seed_everything(args.seed)
    model = Tariff(args.lr)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=args.epochs,
        callbacks=[LargestBill()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, Meters(args.months, args.readings))
    print(f"error on a held-out month: {trainer.callback_metrics['error']:.2f}")


if __name__ == "__main__":
    main()
