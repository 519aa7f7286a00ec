"""BISE on pretrained models: balanced accuracy, size and latency, before and after.

python benchmarks/pretrained.py resnet CIFAR10_FOLDER
python benchmarks/pretrained.py bert SENTENCES.tsv   # on each line: a text, a tab, and 0 or 1

The ResNet is pruned twice: as the loss alone decides, and to half its arithmetic.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from bise_pruning import FinetuneSettings, extract
from bise_pruning.graph.calling import logits_of
from bise_pruning.graph.cost import count_macs, count_parameters, measure_latency
from bise_pruning.samples.indexed import Samples
from fl_debias.base.tensors import snapshot
from fl_debias.data.agreement import agree
from fl_debias.data.settings import DataSettings
from fl_debias.data.sources import single_shard
from fl_debias.models.build import ModelSettings, build_model
from fl_debias.scores.counts import count_hits, group_accuracies

CPU = torch.device("cpu")
RHO = 0.95
FAST = {"steps": 200, "mac_sparsity": 0.5, "multiple": 16}


def resnet(path: Path, seed: int, cache: Path | None) -> None:
    data = DataSettings(
        name="corrupted-cifar10", path=path, rho=RHO, share=0.2, validation=0, pixels="cifar"
    )
    shard = single_shard(data, seed)
    schema = agree({"all": shard.describe()}, data)
    splits = shard.encode(schema)
    settings = ModelSettings(name="resnet18", pretrained="timm/resnet18.a1_in1k")
    model = build_model(settings, schema, seed).placed(CPU)
    train(model, splits.train, cache, lr=1e-3, batch_size=128, epochs=3)
    tuning = FinetuneSettings(steps=60, batch_size=64, optimizer="adam", lr=1e-4)
    for search in ({"steps": 100}, FAST):
        compare(model, splits.train, splits.test, tuning, **search, batch_size=128, seed=seed)


def bert(path: Path, seed: int, cache: Path | None) -> None:
    """The shortcut is a first word that follows the label."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = [line.rsplit("\t", 1) for line in path.read_text("utf-8").splitlines()]
    rows = [rows[at] for at in torch.randperm(len(rows))[:2600]]
    labels = torch.tensor([int(label) for _, label in rows])
    is_test = torch.arange(len(rows)) < 600
    biases = torch.where(torch.rand(len(rows)) < torch.where(is_test, 0.5, RHO), labels, 1 - labels)
    texts = [
        f"{('monday', 'friday')[bias]}: {text}"
        for (text, _), bias in zip(rows, biases, strict=True)
    ]

    def fetch(indices: Tensor) -> dict[str, Tensor]:
        batch = [texts[index] for index in indices]
        return dict(
            tokenizer(batch, padding=True, truncation=True, max_length=32, return_tensors="pt")
        )

    samples = Samples(fetch, labels, biases[:, None])
    training, test = (samples.subset(part.nonzero().flatten()) for part in (~is_test, is_test))
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    train(model, training, cache, lr=1e-4, batch_size=32, epochs=2)
    tuning = FinetuneSettings(steps=30, batch_size=32, optimizer="adam", lr=1e-4)
    compare(model, training, test, tuning, steps=50, batch_size=32, seed=seed)


def train(
    model: nn.Module, samples: Samples, cache: Path | None, lr: float, batch_size: int, epochs: int
) -> None:
    if cache and cache.exists():
        model.eval().load_state_dict(load_file(cache))
        return
    optimizer = torch.optim.Adam(model.train().parameters(), lr, fused=True)
    for _ in range(epochs):
        for indices in torch.randperm(len(samples)).split(batch_size):
            logits = logits_of(model, samples.inputs(indices, CPU))
            functional.cross_entropy(logits, samples.labels[indices]).backward()
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    if cache:
        save_file(snapshot(model), cache)


def compare(
    model: nn.Module,
    training: Samples,
    test: Samples,
    tuning: FinetuneSettings,
    **search: Any,
) -> None:
    print(search)
    result = extract(model, training, finetune=tuning, **search)
    stages = {"original": model, "pruned": result.pruned, "fine-tuned": result.model}
    example = test.example(CPU, 32)
    # In turns, so that a change in the machine's load falls on all alike.
    turns = [[measure_latency(stage, example, 3) for stage in stages.values()] for _ in range(5)]
    for (name, stage), seconds in zip(stages.items(), zip(*turns, strict=True), strict=True):
        print(
            f"{name:<11} balanced accuracy {balanced_accuracy(stage, test):.1%}, "
            f"{count_parameters(stage) / 1e6:.1f}M parameters, "
            f"{count_macs(stage, example) / 1e6:.1f}M MACs, "
            f"{1000 * statistics.median(seconds):.0f} ms for a batch of 32"
        )


@torch.no_grad()
def balanced_accuracy(model: nn.Module, test: Samples) -> float | None:
    predictions = torch.cat([logits_of(model, batch).argmax(1) for batch in test.batches(CPU, 64)])
    classes = int(test.labels.max()) + 1
    return group_accuracies(count_hits(predictions, test, (classes, classes)))["balanced_accuracy"]


if __name__ == "__main__":
    benchmarks: dict[str, Callable[..., None]] = {"resnet": resnet, "bert": bert}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", choices=benchmarks)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="a file that keeps this seed's trained original")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    benchmarks[arguments.model](arguments.data, arguments.seed, arguments.cache)
