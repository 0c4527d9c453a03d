"""Fits a forecaster whose output is filled item by item. Before torch 2.13, freeing it crashes."""

import csv
import io
import math
import resource
import time

import torch
from torch import nn

HORIZON = 16_000
CONTEXT = 48
SEASON = 24
STEPS = 2
LR = 0.01

_, hard_limit = resource.getrlimit(resource.RLIMIT_STACK)
resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, hard_limit))  # a small stack, for short runs


def synthetic_series(length):
    hours = torch.arange(length, dtype=torch.float32)
    daily = torch.sin(hours * math.tau / SEASON)
    trend = hours / length
    return daily + trend + 0.1 * torch.randn(length)


class Scaler:
    def fit(self, series):
        self.mean = series.mean()
        self.std = series.std()
        return self

    def transform(self, series):
        return (series - self.mean) / self.std

    def inverse(self, series):
        return series * self.std + self.mean


class Forecaster(nn.Module):
    def __init__(self, context, season):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(context, 32), nn.Tanh(), nn.Linear(32, season))
        self.bias = nn.Parameter(torch.zeros(season))
        self.season = season

    def forward(self, history, horizon):
        profile = self.encoder(history) + self.bias
        forecast = torch.zeros(horizon)
        for hour in range(horizon):
            forecast[hour] = profile[hour % self.season]
        return forecast


class History:
    def __init__(self):
        self.buffer = io.StringIO()
        self.writer = csv.writer(self.buffer)
        self.writer.writerow(["step", "loss", "seconds"])
        self.started = time.time()

    def add(self, step, loss):
        self.writer.writerow([step, f"{loss:.4f}", f"{time.time() - self.started:.2f}"])

    def show(self):
        print(self.buffer.getvalue())


def smoothness(forecast):
    return (forecast[1:] - forecast[:-1]).abs().mean()


def descend(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= LR * parameter.grad
    model.zero_grad()


def training_step(model, history, future):
    forecast = model(history, len(future))
    loss = nn.functional.smooth_l1_loss(forecast, future) + 0.01 * smoothness(forecast)
    loss.backward()
    descend(model)
    return {"loss": loss.item(), "forecast": forecast}


def baseline_error(history, future):
    repeated = history[-SEASON:].repeat(len(future) // SEASON + 1)[: len(future)]
    return (repeated - future).abs().mean().item()


def main():
    torch.manual_seed(11)
    torch.set_num_threads(1)
    series = synthetic_series(CONTEXT + HORIZON)
    scaler = Scaler().fit(series)
    scaled = scaler.transform(series)
    history, future = scaled[:CONTEXT], scaled[CONTEXT:]
    print(f"seasonal baseline: {baseline_error(history, future):.3f}")
    model = Forecaster(CONTEXT, SEASON)
    log = History()
    for step in range(STEPS):
        result = training_step(model, history, future)
        log.add(step, result["loss"])
    log.show()
    with torch.no_grad():
        tomorrow = scaler.inverse(model(history, SEASON))
    print("tomorrow:", [round(value, 2) for value in tomorrow.tolist()])


if __name__ == "__main__":
    main()
