"""Keeps the difference of two secure sums from being one site's own figures.

A run's sites fall into crowds: those that train, late ones, and held-out ones. A site remembers
the crowds of its first run, and puts all its rows only into sums over whole ones. From any other
sum it withholds some, at a secret rate for each group of label and bias. So where two sums differ
by one site, they also differ by rows of all the others, whatever is counted.
"""

import hashlib
import os
from collections.abc import Sequence

import numpy as np

from clients.node.client import Client
from clients.node.site import Site
from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.data.dataset import Array, Dataset, Shard
from fl_debias.protocol.envelopes import Masking
from fl_debias.protocol.masks import SEED_BYTES, text


def as_summed(client: Client, masking: Masking | None) -> Client:
    """The client, with the rows that it puts into this sum."""
    if masking is None or not masking.clients:
        return client
    crowds = sorted(map(sorted, masking.crowds))
    names = sorted(name for crowd in crowds for name in crowd)
    if names != sorted(client.run.briefing.keys) or min(map(len, crowds)) < client.fewest:
        raise UserError(f"it refuses sites that are not in crowds of {client.fewest} or more.")
    usual, secret = _remembered(client, crowds)
    # One on top of the other, so that no sum of a run has rows that its start-up lacked.
    unusual = [] if all(_is_whole(crowd, usual) for crowd in crowds) else [crowds]
    unusual += [] if _is_whole(masking.clients, crowds) else [[sorted(masking.clients)]]
    if not unusual:
        return client
    shard, stays = client.shard, np.ones(len(client.shard.dataset), bool)
    for sites in unusual:
        stays &= ~_withheld(shard.dataset, text(secret, sites), sum(map(len, sites)))

    def left(rows: Array) -> Array:
        return rows[stays[rows]] if stays[rows].any() else rows[:1]

    splits = map(left, (shard.train, shard.validation, shard.test))
    return client.with_only(Shard(shard.dataset, *splits))


def _is_whole(names: Sequence[str], crowds: list[list[str]]) -> bool:
    return set(names) == {name for crowd in crowds if set(crowd) & set(names) for name in crowd}


def _remembered(client: Client, crowds: list[list[str]]) -> tuple[list[list[str]], str]:
    """Its first crowds and its secret. A fresh secret for each run could be averaged away."""
    if not isinstance(client, Site):
        return crowds, f"{client.config.seed} {client.name}"
    path, key = (client.node.state_dir / name for name in ("crowds.json", "crowds.key"))
    if not path.exists():
        storage.write_json(path, {"crowds": crowds})
    if not key.exists():
        storage.write_bytes(key, os.urandom(SEED_BYTES), private=True)
    return storage.read_json(path)["crowds"], key.read_bytes().hex()


def _withheld(dataset: Dataset, secret: bytes, sites: int) -> Array:
    """Over all the sites, what is withheld from a group varies by a third of one site's part."""
    columns = dataset.labels, *(dataset.biases[name] for name in sorted(dataset.biases))
    codes = np.stack([column.codes for column in columns], 1)
    groups, group_of = np.unique(codes, axis=0, return_inverse=True)
    rates = np.concatenate([_uniform(secret + text(group), 1) for group in groups.tolist()])
    return _uniform(secret, len(dataset)) < rates[group_of.ravel()] * min(0.5, sites**-0.5)


def _uniform(secret: bytes, count: int) -> Array:
    return np.frombuffer(hashlib.shake_256(secret).digest(4 * count), "<u4") / 2**32
