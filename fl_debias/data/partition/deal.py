"""Deal a data set's rows out to simulated clients."""

import numpy as np

from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Array, Column, Split
from fl_debias.data.settings import PartitionSettings

_DRAWS_OF_SHARES = 5_000_000  # bounds the search for a Dirichlet partition to about a second


def deal(
    labels: Array,
    splits: Array,
    clients: int,
    settings: PartitionSettings,
    rng: np.random.Generator,
) -> Column:
    """Each row's client. A client's test rows have the same mix of labels as its training rows."""
    per_label = np.bincount(labels[splits == Split.TRAIN], minlength=labels.max() + 1)
    if clients * settings.min_size > per_label.sum():
        raise UserError(
            f"The partition cannot be made: {per_label.sum()} training rows are too few for "
            f"{clients} clients of {settings.min_size}. Lower clients or partition.min_size."
        )
    owners = np.empty(len(labels), np.int64)
    if settings.kind in ("iid", "feature"):
        for split in Split:
            rows = rng.permutation(np.flatnonzero(splits == split))
            owners[rows] = np.arange(len(rows)) % clients
    else:
        choose = _dirichlet if settings.kind == "dirichlet" else _pathological
        for label, shares in enumerate(choose(per_label, clients, settings, rng)):
            for split in Split:
                rows = rng.permutation(np.flatnonzero((labels == label) & (splits == split)))
                owners[rows] = np.repeat(np.arange(clients), _portions(shares, np.array(len(rows))))
    return Column([str(client) for client in range(clients)], owners)


def _portions(shares: Array, totals: Array) -> Array:
    """Whole numbers in proportion to the last axis of `shares`, that add up to `totals`."""
    ends = (shares.cumsum(-1) / shares.sum(-1, keepdims=True) * totals[..., None]).round()
    return np.diff(ends.astype(np.int64), prepend=0)


def _dirichlet(
    per_label: Array, clients: int, settings: PartitionSettings, rng: np.random.Generator
) -> Array:
    for _ in range(min(5000, 1 + _DRAWS_OF_SHARES // (clients * len(per_label)))):
        shares = rng.dirichlet(np.full(clients, settings.alpha), len(per_label))
        if _portions(shares, per_label).sum(0).min() >= settings.min_size:
            return shares
    raise UserError(
        f"The partition cannot be made: no Dirichlet({settings.alpha}) draw gave each of "
        f"{clients} clients {settings.min_size} training rows. Raise partition.alpha, or lower "
        "clients or partition.min_size."
    )


def _pathological(
    per_label: Array, clients: int, settings: PartitionSettings, rng: np.random.Generator
) -> Array:
    classes, each = len(per_label), settings.classes
    if each > classes or each * clients < classes:
        raise UserError(
            f"The partition cannot be made: {clients} clients with partition.classes={each} "
            f"cannot hold exactly the data's {classes} classes."
        )
    held = np.resize(rng.permutation(classes), (clients, each))
    holds = np.zeros((classes, clients))
    holds[held, np.arange(clients)[:, None]] = 1
    # Uneven amounts, as in the DBE paper; even ones if those leave a client short.
    for shares in (holds * rng.uniform(0.2, 1, holds.shape), holds):
        if _portions(shares, per_label).sum(0).min() >= settings.min_size:
            return shares
    raise UserError(
        f"The partition cannot be made: some of the {clients} clients would get fewer than "
        f"{settings.min_size} training rows. Lower clients or partition.min_size."
    )
