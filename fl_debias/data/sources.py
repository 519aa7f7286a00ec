"""From settings to each client's rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from fl_debias.base import seeds
from fl_debias.base.errors import UserError
from fl_debias.base.settings import did_you_mean
from fl_debias.data.benchmarks import mnist
from fl_debias.data.benchmarks.celeba import celeba
from fl_debias.data.benchmarks.cifar import cifar10, cifar100
from fl_debias.data.benchmarks.civilcomments import civilcomments
from fl_debias.data.benchmarks.corrupted_cifar import corrupted_cifar10
from fl_debias.data.benchmarks.tiny_imagenet import tiny_imagenet
from fl_debias.data.dataset import Array, Column, Dataset, Shard, Split
from fl_debias.data.forms.registry import FORMS, source_of
from fl_debias.data.inputs.frozen import frozen
from fl_debias.data.partition.content import carve_by_content
from fl_debias.data.partition.deal import deal
from fl_debias.data.partition.file import read_partition
from fl_debias.data.partition.shift import Shifted
from fl_debias.data.partition.splits import group_codes, hold_out, include_every_group
from fl_debias.data.settings import DataSettings, PartitionSettings

DEFAULT_CLIENTS = 5
MAX_CLIENTS = 10_000
BENCHMARKS: dict[str, Callable[[DataSettings, np.random.Generator], Dataset]] = {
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
}


def read_dataset(data: DataSettings, seed: int) -> Dataset:
    if data.form in FORMS:
        return FORMS[data.form].read(source_of(data), data)
    dataset = BENCHMARKS[data.name](data, seeds.generator(seed, "data"))
    return replace(dataset, inputs=frozen(dataset.inputs, data))


def single_shard(data: DataSettings, seed: int) -> Shard:
    """All the data, for one holder."""
    together = data.model_copy(update={"client": None, "holdout": []})
    (shard,) = simulate(together, PartitionSettings(kind="iid", min_size=1), 1, seed).values()
    return shard


def simulate(
    data: DataSettings, partition: PartitionSettings, clients: int | None, seed: int
) -> dict[str, Shard]:
    """Every simulated client's shard, by name."""
    dataset, rng = read_dataset(data, seed), seeds.generator(seed, "partition")
    splits, notes = np.full(len(dataset), Split.TRAIN), list(dataset.notes)
    if dataset.splits is not None and not (partition.pool or data.all_test):
        splits[:] = dataset.splits

    rows = np.flatnonzero(dataset.labels.codes >= 0)
    if partition.file:
        rows, owners, listed_splits = read_partition(partition.file, len(dataset), data.parsing)
        if (dataset.labels.codes[rows] < 0).any():
            raise UserError(f"{partition.file} lists a row that has no label.")
        if listed_splits is not None:
            splits[rows] = listed_splits
            dataset = dataset if data.group else replace(dataset, groups=None)
        if unlisted := len(dataset) - len(rows):
            notes.append(
                f"{unlisted:,} rows are not listed in {partition.file.name}, and are not used."
            )
    elif dataset.clients:
        present, codes = np.unique(dataset.clients.codes[rows], return_inverse=True)
        owners = Column([dataset.clients.names[code] for code in present], codes)
    else:
        if data.share < 1:
            rows = np.intersect1d(rows, _subsample(dataset, splits, data.share, rng))
        first, unit = _units(dataset, rows)
        labels, count = dataset.labels.codes[rows[first]], clients or DEFAULT_CLIENTS
        fewest = math.ceil(partition.min_size * len(first) / len(rows))  # in units, not rows
        how = partition.model_copy(update={"min_size": fewest})
        owners = deal(labels, splits[rows[first]], count, how, rng).taken(unit)
    if clients not in (None, len(owners.names)):
        raise UserError(f"clients={clients}, but the data names {len(owners.names):,}.")
    if len(owners.names) > MAX_CLIENTS:
        raise UserError(
            f"The data names {len(owners.names):,} clients; the limit is {MAX_CLIENTS:,}."
        )

    require_holdout(data.holdout, owners.names)
    trains = ~np.isin(owners.names, data.holdout)[owners.codes]
    if data.all_test:
        splits[:] = Split.TRAIN
    elif data.splitting == "independent":
        carve_by_content(dataset, data, rows[trains], owners.codes[trains], splits, seed)
    else:
        _carve(dataset, data, rows[trains], owners.codes[trains], splits, rng)
    splits[rows[~trains]] = Split.TEST
    if dataset.table is not None:
        notes += _on_splits(dataset, data, rows, splits[rows])
    if partition.kind == "feature":
        of_row = np.zeros(len(dataset), np.int64)
        of_row[rows] = owners.codes
        shift = len(owners.names), partition.shift, seed
        dataset = replace(
            dataset, inputs=Shifted(dataset.inputs, of_row, np.arange(len(dataset)), *shift)
        )
    shards = _shards(replace(dataset, notes=notes), rows, owners, splits)
    for name, shard in shards.items():
        if len(shard.train) == 0 and name not in data.holdout:
            raise UserError(
                f"Client '{name}' has no training rows. To test on it, set data.holdout."
            )
        if data.all_test and len(shard.train):  # nothing trains, but start-up reads those rows
            shards[name] = replace(shard, test=shard.train)
    return shards


def require_holdout(holdout: Sequence[str], clients: Sequence[str]) -> None:
    for name in holdout:
        if name not in clients:
            raise UserError(
                f"data.holdout: there is no client '{name}'. {did_you_mean(name, clients)}"
            )
    if holdout and set(holdout) == set(clients):
        raise UserError("data.holdout leaves no client to train.")


def _units(dataset: Dataset, rows: Array) -> tuple[Array, Array]:
    """What is dealt and split as a whole: each unit's first row, and each row's unit."""
    if dataset.groups is None:
        return np.arange(len(rows)), np.arange(len(rows))
    return np.unique(dataset.groups[rows], return_index=True, return_inverse=True)[1:]


def _carve(
    dataset: Dataset,
    data: DataSettings,
    rows: Array,
    owners: Array,
    splits: Array,
    rng: np.random.Generator,
) -> None:
    """What the data lacks is carved from its training rows, so it is just as biased."""
    first, unit = _units(dataset, rows)
    own = splits[rows[first]]
    if (apart := own[unit] != splits[rows]).any():
        row = apart.argmax()
        raise UserError(
            f"Rows {rows[first[unit[row]]] + 1} and {rows[row] + 1} share their "
            f"{data.group or 'patient'}, but the data puts them into different splits. Mend that, "
            "or set data.group=none."
        )
    strata = dataset.labels.codes[rows[first]], group_codes(dataset)[rows[first]], owners[first]
    for split, share in ((Split.TEST, data.test), (Split.VALIDATION, data.validation)):
        if split not in own:
            own = hold_out(own, split, share, strata, rng)
            if data.form in FORMS.keys() - {"image-folders"} and share > 0:
                own = include_every_group(own, split, strata, rng)
    splits[rows] = own[unit]


def _on_splits(dataset: Dataset, data: DataSettings, rows: Array, splits: Array) -> Iterator[str]:
    trains = splits == Split.TRAIN
    named = ({} if dataset.targets else {"the label": dataset.labels}) | dataset.biases
    for what, column in named.items():
        if len(unseen := np.setdiff1d(column.codes[rows], column.codes[rows[trains]])):
            names = ", ".join(f"'{column.names[code]}'" for code in unseen[:5])
            yield f"Warning: these values of {what} are in no training row: {names}."
    if dataset.groups is not None:
        groups = dataset.groups[rows]
        if shared := len(np.intersect1d(groups[trains], groups[~trains])):
            yield f"Warning: {shared:,} people or inputs are both held out and trained on."


def _subsample(dataset: Dataset, splits: Array, share: float, rng: np.random.Generator) -> Array:
    groups = group_codes(dataset)
    strata = dataset.labels.codes, splits * (groups.max() + 1) + groups, splits
    dropped = hold_out(np.full(len(dataset), Split.TRAIN), Split.TEST, 1 - share, strata, rng)
    return np.flatnonzero(dropped == Split.TRAIN)


def _shards(dataset: Dataset, rows: Array, owners: Column, splits: Array) -> dict[str, Shard]:
    ends = np.bincount(owners.codes, minlength=len(owners.names)).cumsum()
    parts = np.split(rows[owners.codes.argsort(kind="stable")], ends[:-1])
    return {n: Shard.of(dataset, part, splits) for n, part in zip(owners.names, parts, strict=True)}


def pooled(shards: Sequence[Shard]) -> Shard:
    """Simulated clients' rows, as if one holder had them all."""
    rows = ((shard.train, shard.validation, shard.test) for shard in shards)
    return Shard(shards[0].dataset, *(np.concatenate(part) for part in zip(*rows, strict=True)))
