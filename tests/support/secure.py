"""Secure runs on sites in this process, and all that their server receives."""

from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy import stats

from clients import handlers
from fl_debias.protocol.envelopes import Reply, unpack
from fl_debias.protocol.masks import request_digest
from fl_debias.protocol.wire import from_records
from tests.fl_debias.data.test_own_data import visits
from tests.support.grid import SiteGrid, clients_of, order_of

SECURE = "privacy.secure=true"
TINY = (
    *("data.label=outcome", "data.bias=sex", "model.width=0.1", "rounds=2"),
    *("bise.steps=2", "bise.finetune.steps=2", "bise.finetune.rounds=1", "bise.baselines=[]"),
)


def hospitals(names="abc", root="state", **options):
    table = visits(150 * len(names)).drop(columns="hospital")
    table["outcome"] = np.where(table.outcome == "=1+1", "Yes", "No")
    for at, name in enumerate(names):
        table[at :: len(names)].to_csv(f"{name}.csv", index=False)
    grid = SiteGrid({name: f"{name}.csv" for name in names}, Path(root).resolve())
    return grid.deploy(**options)


class Traffic(list):
    """An intercept. It records a reply even if `meddle` then holds it back: it may come late."""

    def __init__(self, meddle=lambda seen, message, reply: reply):
        self.meddle = meddle

    def __bool__(self):
        return True

    def __call__(self, message, reply):
        if not message.content:
            return reply
        assert set(reply.content) == {"arrays", "config"}
        order, opened = order_of(message), from_records(Reply, reply.content)
        asked = unpack(handlers.HANDLERS[order.kind][0], order.fields, order.tensors)
        seen = SimpleNamespace(order=order, asked=asked, reply=opened, names=clients_of(message))
        self.append(seen)
        return self.meddle(seen, message, reply)

    def exposed(self):
        """The kinds of request with a reply that can be told from uniform noise."""
        return {s.order.kind for s in self if not all(map(is_noise, s.reply.tensors.values()))}

    def groups(self):
        """For each request, every group of sites whose sum the server can work out."""
        replies, freed, digests = defaultdict(set), defaultdict(lambda: defaultdict(set)), {}
        for seen in self:
            if "sums" in seen.reply.tensors:
                masking = seen.order.masking
                replies[masking.nonce].update(seen.names)
                digests[masking.nonce] = request_digest(seen.order, seen.asked), masking
            elif seen.order.kind == "Unmask" and seen.reply.answers:
                freed[seen.asked.nonce][frozenset(seen.asked.clients)].update(seen.names)
        groups = defaultdict(set)
        for nonce, (digest, masking) in digests.items():
            groups[digest].update(freed[nonce])
            if not masking.dealt and replies[nonce] == set(masking.clients):
                groups[digest].add(frozenset(masking.clients))
        return groups


def is_noise(words):
    """Uniform words fail this about once in ten million. Plain ones are small, or zero."""
    values = words.numpy()
    counts = np.bincount(values.view(np.uint8), minlength=256)
    is_even = len(values) < 320 or stats.chisquare(counts).pvalue > 1e-9
    is_small = np.abs(values.astype(float)) < 2.0**50
    return is_even and stats.binom.sf(is_small.sum() - 1, len(values), 2.0**-13) > 1e-7
