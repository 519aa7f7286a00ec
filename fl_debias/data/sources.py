"""From settings to each client's rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fl_debias.base import seeds
from fl_debias.base.errors import UserError
from fl_debias.data.benchmarks import mnist
from fl_debias.data.benchmarks.celeba import celeba
from fl_debias.data.benchmarks.cifar import cifar10, cifar100
from fl_debias.data.benchmarks.civilcomments import civilcomments
from fl_debias.data.benchmarks.corrupted_cifar import corrupted_cifar10
from fl_debias.data.benchmarks.tiny_imagenet import tiny_imagenet
from fl_debias.data.dataset import Array, Column, Dataset, Shard, Split
from fl_debias.data.own import forms
from fl_debias.data.partition.deal import deal
from fl_debias.data.partition.file import read_partition
from fl_debias.data.partition.splits import group_codes, hold_out, include_every_group
from fl_debias.data.settings import LISTED, DataSettings, PartitionSettings

DEFAULT_CLIENTS = 5
MAX_CLIENTS = 10_000
READERS: dict[str, Callable[[DataSettings, np.random.Generator], Dataset]] = {
    "digits": mnist.digits,
    "mnist": mnist.mnist,
    "fashion-mnist": mnist.fashion_mnist,
    "biased-mnist": mnist.biased_mnist,
    "multicolor-mnist": mnist.multicolor_mnist,
    "cifar10": cifar10,
    "cifar100": cifar100,
    "tiny-imagenet": tiny_imagenet,
    "corrupted-cifar10": corrupted_cifar10,
    "celeba": celeba,
    "civilcomments": civilcomments,
    "image-folders": forms.image_folders,
    **dict.fromkeys(LISTED, forms.listed),
}


def read_dataset(data: DataSettings, seed: int) -> Dataset:
    return READERS[data.name](data, seeds.generator(seed, "data"))


def single_shard(data: DataSettings, seed: int) -> Shard:
    """All the data, for one holder."""
    together = data.model_copy(update={"client": None})
    (shard,) = simulate(together, PartitionSettings(kind="iid", min_size=1), 1, seed).values()
    return shard


def simulate(
    data: DataSettings, partition: PartitionSettings, clients: int | None, seed: int
) -> dict[str, Shard]:
    """Every simulated client's shard, by name."""
    dataset, rng = read_dataset(data, seed), seeds.generator(seed, "partition")
    splits = np.full(len(dataset), Split.TRAIN)
    if dataset.splits is not None and not partition.pool:
        splits[:] = dataset.splits

    rows = np.flatnonzero(dataset.labels.codes >= 0)
    if partition.file:
        rows, owners, listed_splits = read_partition(partition.file, len(dataset))
        if (dataset.labels.codes[rows] < 0).any():
            raise UserError(f"{partition.file} lists a row that has no label.")
        if listed_splits is not None:
            splits[rows] = listed_splits
        if unlisted := len(dataset) - len(rows):
            note = f"{unlisted:,} rows are not listed in {partition.file.name}, and are not used."
            dataset = replace(dataset, notes=[*dataset.notes, note])
    elif dataset.clients:
        owners = Column.of(np.array(dataset.clients.names)[dataset.clients.codes[rows]])
    else:
        if data.share < 1:
            rows = np.intersect1d(rows, _subsample(dataset, splits, data.share, rng))
        labels = dataset.labels.codes[rows]
        owners = deal(labels, splits[rows], clients or DEFAULT_CLIENTS, partition, rng)
    if clients not in (None, len(owners.names)):
        raise UserError(f"clients={clients}, but the data names {len(owners.names):,}.")
    if len(owners.names) > MAX_CLIENTS:
        raise UserError(
            f"The data names {len(owners.names):,} clients; the limit is {MAX_CLIENTS:,}."
        )

    # What the data lacks is carved from its training rows, so it is just as biased.
    strata = dataset.labels.codes[rows], group_codes(dataset)[rows], owners.codes
    for split, share in ((Split.TEST, data.test), (Split.VALIDATION, data.validation)):
        if split not in splits[rows]:
            splits[rows] = hold_out(splits[rows], split, share, strata, rng)
            if data.name in LISTED and share > 0:
                splits[rows] = include_every_group(splits[rows], split, strata, rng)
    return _shards(dataset, rows, owners, splits)


def _subsample(dataset: Dataset, splits: Array, share: float, rng: np.random.Generator) -> Array:
    groups = group_codes(dataset)
    strata = dataset.labels.codes, splits * (groups.max() + 1) + groups, splits
    dropped = hold_out(np.full(len(dataset), Split.TRAIN), Split.TEST, 1 - share, strata, rng)
    return np.flatnonzero(dropped == Split.TRAIN)


def _shards(dataset: Dataset, rows: Array, owners: Column, splits: Array) -> dict[str, Shard]:
    ends = np.bincount(owners.codes, minlength=len(owners.names)).cumsum()
    parts = np.split(rows[owners.codes.argsort(kind="stable")], ends[:-1])
    shards = {
        n: Shard.of(dataset, part, splits) for n, part in zip(owners.names, parts, strict=True)
    }
    for name, shard in shards.items():
        if len(shard.train) == 0:
            raise UserError(f"Client '{name}' has no training rows.")
    return shards


def pooled(shards: Sequence[Shard]) -> Shard:
    """Simulated clients' rows, as if one holder had them all."""
    rows = ((shard.train, shard.validation, shard.test) for shard in shards)
    return Shard(shards[0].dataset, *(np.concatenate(part) for part in zip(*rows, strict=True)))
