"""Hold out validation and test rows, so that every group and client is in each split."""

import re
from collections.abc import Sequence

import numpy as np

from fl_debias.data.dataset import Array, Dataset, Split

_SPELLINGS = {
    Split.TRAIN: r"train(ing)?|tr|0",
    Split.VALIDATION: r"val(id(ation|ate)?)?|va|dev|1",
    Split.TEST: r"test(ing)?|te|2",
}


def parse_split(text: str) -> Split | None:
    for split, pattern in _SPELLINGS.items():
        if re.fullmatch(rf"({pattern})([.,]0+)?", text.strip(), re.IGNORECASE):
            return split
    return None


def group_codes(dataset: Dataset) -> Array:
    codes = dataset.labels.codes
    for bias in dataset.biases.values():
        codes = codes * len(bias.names) + bias.codes
    return codes


def hold_out(
    splits: Array, into: Split, share: float, strata: Sequence[Array], rng: np.random.Generator
) -> Array:
    """Move a share of the training rows `into` another split.

    `strata` are each row's label, group and client. Rows are sorted by them and taken at even
    steps, so rare groups get their share too. Every label and client keeps a training row.
    """
    rows = rng.permutation(np.flatnonzero(splits == Split.TRAIN))
    labels, groups, owners = strata
    rows = rows[np.lexsort((owners[rows], groups[rows]))]
    taken = np.diff(np.floor(np.arange(len(rows) + 1) * share + rng.random())) > 0
    for keys in (labels[rows], owners[rows]):
        distinct, first = np.unique(keys, return_index=True)
        taken[first[~np.isin(distinct, keys[~taken])]] = False
    splits = splits.copy()
    splits[rows[taken]] = into
    return splits


def include_every_group(
    splits: Array, into: Split, strata: Sequence[Array], rng: np.random.Generator
) -> Array:
    """Give `into` one row of each group that it lacks, where training can spare one."""
    _, groups, owners = strata
    splits = splits.copy()
    for group in np.setdiff1d(groups, groups[splits == into]):
        training = splits == Split.TRAIN
        can_spare = np.bincount(owners[training], minlength=owners.max() + 1) > 1
        candidates = np.flatnonzero(training & (groups == group) & can_spare[owners])
        if len(candidates) > 1:
            splits[rng.choice(candidates)] = into
    return splits
