"""The model, the data, and the loops that train and test."""

from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

from clients import dbe

CLIENTS = 10
# One colour for each digit, as red, green and blue.
COLOURS = torch.tensor(
    [[2, 0, 0, 2, 2, 0, 2, 1, 0, 2], [0, 2, 0, 2, 0, 2, 1, 0, 1, 2], [0, 0, 2, 0, 2, 2, 0, 2, 1, 2]]
).T.div(2)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 3, padding=1)
        self.fc1 = nn.Linear(32 * 4 * 4, 64)
        self.fc2 = nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = functional.relu(self.conv1(images))
        x = functional.max_pool2d(functional.relu(self.conv2(x)), 2)
        return self.fc2(functional.relu(self.fc1(x.flatten(1))))


@cache
def coloured_digits(seed: int) -> tuple[TensorDataset, TensorDataset]:
    """Two sets of (image, label, colour): the clients' images, and 360 that no client has.

    In the first, most digits have their own colour. In the second, colours are random.
    """
    digits, rng = load_digits(), np.random.default_rng(seed)
    order = rng.permutation(len(digits.target))
    labels = torch.tensor(digits.target[order])
    own = torch.tensor(rng.random(len(labels)) < 0.8)
    own[:360] = False
    colours = labels.where(own, torch.tensor(rng.integers(10, size=len(labels))))
    grey = torch.tensor(digits.images[order] / 16, dtype=torch.float32)
    images = 4 * grey[:, None] * COLOURS[colours, :, None, None] - 1
    data = TensorDataset(images, labels, colours)
    return TensorDataset(*data[360:]), TensorDataset(*data[:360])


@cache
def client_data(seed: int, client: int, split: str) -> Subset:
    """A client's "train" or "test" data. Most of its images show the same few digits."""
    data, rng = coloured_digits(seed)[0], np.random.default_rng(seed)
    shares = rng.dirichlet([0.2] * CLIENTS, size=10)
    owners = np.array([rng.choice(CLIENTS, p=shares[label]) for label in data.tensors[1].tolist()])
    owners[: 8 * CLIENTS] = np.arange(8 * CLIENTS) % CLIENTS  # so that nobody is left with none
    rows = rng.permutation(np.flatnonzero(owners == client)).tolist()
    cut = len(rows) // 4
    return Subset(data, {"train": rows[cut:], "test": rows[:cut]}[split])


def train(model: nn.Module, loader: DataLoader, epochs: int, lr: float) -> float:
    """The mean loss."""
    model.train()
    optimizer = torch.optim.SGD([*model.parameters(), *dbe.parameters(model)], lr, momentum=0.9)
    total = 0.0
    for _ in range(epochs):
        for images, labels, _ in loader:
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(images), labels)
            loss = loss + dbe.penalty(model)
            loss.backward()
            optimizer.step()
            total += loss.item()
    return total / (epochs * len(loader))


@torch.no_grad()
def test(model: nn.Module, loader: DataLoader) -> float:
    """The accuracy."""
    model.eval()
    right = sum(int((model(images).argmax(1) == labels).sum()) for images, labels, _ in loader)
    return right / len(loader.dataset)
