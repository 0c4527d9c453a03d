"""Two ranks train a classifier, and all-reduce class counts whose lengths differ."""

import os
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

WORLD_SIZE = 2
FEATURES = 24
CLASSES = 10
SAMPLES = 64
BATCH_SIZE = 16
EPOCHS = 2
LR = 0.05


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(self.norm(x)).relu()


def build_model():
    layers = [nn.Linear(FEATURES, 32)]
    for _ in range(2):
        layers.append(Block(32))
    layers.append(nn.Linear(32, CLASSES))
    return nn.Sequential(*layers)


def load_shard(rank):
    generator = torch.Generator().manual_seed(rank)
    inputs = torch.randn(SAMPLES, FEATURES, generator=generator)
    labels = torch.arange(SAMPLES) % (3 + 7 * rank)
    inputs = (inputs - inputs.mean(0)) / inputs.std(0)
    return inputs, labels


def batches(inputs, labels):
    order = torch.randperm(len(inputs))
    for start in range(0, len(inputs), BATCH_SIZE):
        chosen = order[start : start + BATCH_SIZE]
        yield inputs[chosen], labels[chosen]


def report(rank, message):
    if rank == 0:
        print(f"[{time.strftime('%H:%M:%S')}] {message}", flush=True)


def broadcast_weights(model):
    for parameter in model.parameters():
        dist.broadcast(parameter.data, src=0)


def average_and_step(model):
    with torch.no_grad():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter -= LR * parameter.grad / WORLD_SIZE
            parameter.grad = None


def class_balance(labels):
    counts = torch.bincount(labels)
    dist.all_reduce(counts)
    return counts / counts.sum()


def accuracy(model, inputs, labels):
    with torch.no_grad():
        hits = (model(inputs).argmax(1) == labels).float().mean()
    dist.all_reduce(hits)
    return hits.item() / WORLD_SIZE


def worker(rank, store):
    torch.set_num_threads(1)
    torch.manual_seed(1234)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=WORLD_SIZE)
    model = build_model()
    broadcast_weights(model)
    inputs, labels = load_shard(rank)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    history = []
    for epoch in range(EPOCHS):
        for x, y in batches(inputs, labels):
            loss = criterion(model(x), y)
            loss.backward()
            average_and_step(model)
            history.append(loss.item())
        report(rank, f"epoch {epoch}: accuracy {accuracy(model, inputs, labels):.2f}")
    balance = class_balance(labels)
    report(rank, f"class balance {balance.tolist()}")
    report(rank, f"mean loss {sum(history) / len(history):.3f}")
    dist.barrier()
    dist.destroy_process_group()


def main():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = os.path.join(tempfile.mkdtemp(), "store")
    started = time.time()
    mp.start_processes(worker, args=(store,), nprocs=WORLD_SIZE, start_method="fork")
    print(f"done in {time.time() - started:.1f} s")


if __name__ == "__main__":
    main()
