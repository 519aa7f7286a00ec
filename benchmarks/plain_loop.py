"""The baseline: DBE as a plain sequential PyTorch loop with DataLoaders, on all cores."""

import copy
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from bise_pruning.samples.indexed import Samples
from fl_debias.preflight import Survey


def round_times(found: Survey) -> Iterator[float]:
    """Each round scores every client's own model on its test data, and then trains it."""
    train, (channels, side, _) = found.config.train, found.schema.encoding["shape"]
    on_gpu = found.config.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    model = nn.Sequential(
        *(nn.Conv2d(channels, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * (((side - 4) // 2 - 4) // 2) ** 2, 512), nn.ReLU()),
        nn.Linear(512, len(found.schema.labels)),
    ).to(device)

    def tensors(samples: Samples) -> TensorDataset:
        inputs = samples.fetch(torch.arange(len(samples)))
        return TensorDataset(torch.empty(inputs.shape).copy_(inputs), samples.labels)

    clients = [shard.encode(found.schema) for shard in found.shards.values()]
    sets = [(tensors(client.train), tensors(client.test)) for client in clients]
    offsets = [torch.zeros(512, device=device, requires_grad=True) for _ in clients]
    consensus = torch.zeros(512, device=device)  # its value does not change the time
    total = sum(len(own) for own, _ in sets)
    while True:
        started, average, hits = time.perf_counter(), dict[str, Tensor](), 0
        for (own, test), offset in zip(sets, offsets, strict=True):
            local = copy.deepcopy(model)
            extractor, head = local[:-1], local[-1]
            with torch.no_grad():
                for x, y in DataLoader(test, train.batch_size):
                    predicted = head(extractor(x.to(device)) + offset).argmax(1)
                    hits += int((predicted == y.to(device)).sum())
            optimizer = torch.optim.SGD([*local.parameters(), offset], train.lr)
            for x, y in DataLoader(own, train.batch_size, shuffle=True, drop_last=True):
                features = extractor(x.to(device))
                loss = functional.cross_entropy(head(features + offset), y.to(device))
                pull = functional.mse_loss(features.mean(0), consensus) / 2
                optimizer.zero_grad()
                (loss + found.config.dbe.kappa * pull).backward()
                optimizer.step()
            for name, value in local.state_dict().items():
                average[name] = average.get(name, 0) + value * (len(own) / total)
        model.load_state_dict(average)
        yield time.perf_counter() - started
