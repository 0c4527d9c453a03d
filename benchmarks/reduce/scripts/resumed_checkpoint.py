"""Resumes an autoencoder, and saves over the checkpoint that its weights are mapped from."""

import math
import random
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import nn


@dataclass
class Config:
    width: int = 256
    latent: int = 32
    batch_size: int = 32
    steps: int = 6
    warmup: int = 2
    lr: float = 1e-2
    seed: int = 7


class AutoEncoder(nn.Module):
    def __init__(self, width, latent):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(width, 128), nn.GELU(), nn.Linear(128, latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 128), nn.GELU(), nn.Linear(128, width))

    def forward(self, x):
        code = self.encoder(x)
        return self.decoder(code), code


class Meter:
    def __init__(self):
        self.total = 0.0
        self.count = 0

    def update(self, value):
        self.total += value
        self.count += 1

    @property
    def mean(self):
        return self.total / max(self.count, 1)


def seed_everything(seed):
    random.seed(seed)
    torch.manual_seed(seed)


def learning_rate(step, config):
    if step < config.warmup:
        return config.lr * (step + 1) / config.warmup
    progress = (step - config.warmup) / (config.steps - config.warmup)
    return config.lr * 0.5 * (1 + math.cos(math.pi * progress))


def make_batch(config):
    phase = torch.rand(config.batch_size, 1) * math.tau
    grid = torch.linspace(0, math.tau, config.width)
    return torch.sin(grid + phase) + 0.05 * torch.randn(config.batch_size, config.width)


def train(model, config):
    meter = Meter()
    started = time.time()
    for step in range(config.steps):
        batch = make_batch(config)
        output, code = model(batch)
        loss = (output - batch).pow(2).mean() + 1e-3 * code.abs().mean()
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= learning_rate(step, config) * parameter.grad
        meter.update(loss.item())
    print(f"loss {meter.mean:.4f} in {time.time() - started:.1f} s")
    return meter.mean


def save_checkpoint(path, model, config, loss):
    state = {"model": model.state_dict(), "config": asdict(config), "loss": loss}
    torch.save(state, path)
    print("saved", path.name)


def mark_resumed(path):
    state = torch.load(path, mmap=True)
    state["resumed"] = state.get("resumed", 0) + 1
    print("resuming from a loss of", state["loss"])
    torch.save(state, path)
    return state


def main():
    config = Config()
    seed_everything(config.seed)
    folder = Path(tempfile.mkdtemp()) / "checkpoints"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "last.pt"
    model = AutoEncoder(config.width, config.latent)
    print(sum(p.numel() for p in model.parameters()), "parameters")
    loss = train(model, config)
    save_checkpoint(path, model, config, loss)
    state = mark_resumed(path)
    resumed = AutoEncoder(config.width, config.latent)
    resumed.load_state_dict(state["model"])
    final = train(resumed, config)
    if final > loss:
        print("the loss went up after resuming")
    save_checkpoint(folder / "final.pt", resumed, config, final)


if __name__ == "__main__":
    main()
