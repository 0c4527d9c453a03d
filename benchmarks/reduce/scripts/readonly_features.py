"""Trains a probe on cached features. A worker writes to a read-only memory map."""

import argparse
import json
import logging
import os
import tempfile

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

log = logging.getLogger("probe")


def parse_args():
    parser = argparse.ArgumentParser()
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3e-3)
    return parser.parse_args()


def build_cache(folder, samples, width, classes):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(samples, width)).astype(np.float32)
    labels = rng.integers(classes, size=samples)
    np.save(os.path.join(folder, "features.npy"), features)
    np.save(os.path.join(folder, "labels.npy"), labels)
    with open(os.path.join(folder, "meta.json"), "w") as file:
        json.dump({"samples": samples, "width": width}, file)


class CachedFeatures(Dataset):
    def __init__(self, folder, noise=0.0):
        self.features = np.load(os.path.join(folder, "features.npy"), mmap_mode="r")
        self.labels = np.load(os.path.join(folder, "labels.npy"))
        self.noise = noise

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        row = torch.from_numpy(self.features[index])
        label = int(self.labels[index])
        row -= row.mean()
        if self.noise:
            row = row + self.noise * torch.randn_like(row)
        return row, label


class Probe(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.hidden = nn.Linear(width, 64)
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(64, classes)

    def forward(self, x):
        x = self.hidden(self.norm(x)).relu()
        return self.head(self.drop(x))


def train_one_epoch(model, loader, optimizer, epoch):
    model.train()
    total = 0.0
    for step, (rows, labels) in enumerate(loader):
        loss = nn.functional.cross_entropy(model(rows), labels)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        total += loss.item()
        if step % 8 == 0:
            log.info("epoch %d step %d loss %.3f", epoch, step, loss.item())
    return total / len(loader)


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    correct = 0
    for rows, labels in loader:
        correct += (model(rows).argmax(1) == labels).sum().item()
    return correct / len(loader.dataset)


def main():
    args = parse_args()
    logging.basicConfig(level=logging.INFO)
    torch.manual_seed(0)
    folder = tempfile.mkdtemp()
    build_cache(folder, args.samples, args.width, args.classes)
    train_set = CachedFeatures(folder, noise=0.05)
    val_set = CachedFeatures(folder)
    train_loader = DataLoader(train_set, args.batch_size, shuffle=True, num_workers=args.workers)
    val_loader = DataLoader(val_set, args.batch_size)
    model = Probe(args.width, args.classes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    best = 0.0
    for epoch in range(args.epochs):
        loss = train_one_epoch(model, train_loader, optimizer, epoch)
        accuracy = evaluate(model, val_loader)
        scheduler.step()
        log.info("epoch %d: loss %.3f, accuracy %.3f", epoch, loss, accuracy)
        if accuracy > best:
            best = accuracy
            torch.save(model.state_dict(), os.path.join(folder, "best.pt"))


if __name__ == "__main__":
    main()
