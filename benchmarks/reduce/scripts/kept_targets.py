"""Evaluates a tagger, and runs out of file descriptors by keeping every batch's targets."""

import collections
import resource
import statistics

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SETTINGS = {
    "vocabulary": 200,
    "length": 12,
    "tags": 5,
    "train_size": 64,
    "test_size": 400,
    "batch_size": 2,
    "workers": 1,
    "lr": 0.1,
}


def limit_open_files(count):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))  # as on the cluster


def make_split(size):
    tokens = torch.randint(SETTINGS["vocabulary"], (size, SETTINGS["length"]))
    tags = tokens % SETTINGS["tags"]
    return TensorDataset(tokens, tags)


class Tagger(nn.Module):
    def __init__(self, vocabulary, tags, width=16):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.mix = nn.Conv1d(width, width, 3, padding=1)
        self.out = nn.Linear(width, tags)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.embed.weight, std=0.1)
        nn.init.zeros_(self.out.bias)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.mix(x.transpose(1, 2)).transpose(1, 2).tanh()
        return self.out(x)


class EarlyStopping:
    def __init__(self, patience):
        self.patience = patience
        self.best = float("inf")
        self.waited = 0

    def should_stop(self, loss):
        if loss < self.best:
            self.best = loss
            self.waited = 0
        else:
            self.waited += 1
        return self.waited >= self.patience


def fit(model, dataset):
    stopper = EarlyStopping(patience=2)
    for epoch in range(3):
        losses = []
        for tokens, tags in DataLoader(dataset, batch_size=16, shuffle=True):
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tags.flatten())
            model.zero_grad()
            loss.backward()
            for parameter in model.parameters():
                parameter.data -= SETTINGS["lr"] * parameter.grad
            losses.append(loss.item())
        print(f"epoch {epoch}: {statistics.mean(losses):.3f}")
        if stopper.should_stop(statistics.mean(losses)):
            break


def predict(model, dataset):
    loader = DataLoader(dataset, batch_size=SETTINGS["batch_size"], num_workers=SETTINGS["workers"])
    predictions = []
    targets = []
    model.eval()
    with torch.no_grad():
        for tokens, tags in loader:
            predictions.append(model(tokens).argmax(-1))
            targets.append(tags)
    return torch.cat(predictions), torch.cat(targets)


def summarise(predictions, targets):
    pairs = zip(targets.flatten().tolist(), predictions.flatten().tolist(), strict=True)
    confusion = collections.Counter(pairs)
    for tag in range(SETTINGS["tags"]):
        total = sum(count for (true, _), count in confusion.items() if true == tag)
        print(f"tag {tag}: recall {confusion[tag, tag] / total:.2f}")


def main():
    limit_open_files(128)
    torch.manual_seed(3)
    torch.set_num_threads(1)
    train_set = make_split(SETTINGS["train_size"])
    test_set = make_split(SETTINGS["test_size"])
    model = Tagger(SETTINGS["vocabulary"], SETTINGS["tags"])
    fit(model, train_set)
    predictions, targets = predict(model, test_set)
    summarise(predictions, targets)


if __name__ == "__main__":
    main()
