"""Secure sums, after Bonawitz et al. (CCS 2017): what is asked besides the request itself.

Each pair of clients derives a mask that one adds and the other subtracts. Where every client must
answer, that is all. Where some may drop out, a sum takes three exchanges:

1. `Deal`: each client draws a mask of its own, and gives every other client a sealed share of it.
2. The request, answered under all those masks. If a reply is missing, the others begin again, and
   these masks are never lifted. So a reply that comes late is of no use.
3. `Unmask`: the server gets the shares, from any majority.

So a client always knows with whom it is summed, and clients.phases.crowds relies on that. Its reply
ends in the numbers of training, validation and test rows that it withheld.
"""

import re
from dataclasses import dataclass

from fl_debias.protocol.envelopes import Dealt, SignedKey
from fl_debias.protocol.requests import BadReply, Question


@dataclass(frozen=True)
class Offer:
    name: str
    key: SignedKey
    fewest: int  # clients in any sum that this one joins


@dataclass(frozen=True)
class OfferKey(Question[Offer]):
    """A public key for this run, which says nothing about the data. It comes before all else."""

    answer_type = Offer
    is_safe = is_free = True

    def check(self, answer: Offer) -> None:
        _require_hex(answer.key.public, 32)


@dataclass(frozen=True)
class Deal(Question[Dealt]):
    """Encrypted shares of a random mask, one for each other site."""

    answer_type = Dealt
    is_safe = is_free = True

    nonce: str
    clients: list[str]
    threshold: int  # so many shares give a secret back

    def check(self, answer: Dealt) -> None:
        if answer.sealed.keys() != set(self.clients):
            raise BadReply("its shares are not for the clients that were asked.")


@dataclass(frozen=True)
class Shares:
    shares: dict[str, str]  # by whose secret it is


@dataclass(frozen=True)
class Unmask(Question[Shares]):
    """Shares of the sites' random masks, with which their total can be read."""

    answer_type = Shares
    is_safe = is_free = True

    nonce: str
    clients: list[str]

    def check(self, answer: Shares) -> None:
        if answer.shares.keys() != set(self.clients):
            raise BadReply("its shares are not of the clients that were named.")
        for share in answer.shares.values():
            _require_hex(share, 16)


def majority(clients: int) -> int:
    """Two groups of this size overlap, so they cannot unmask two sums of one request."""
    return clients // 2 + 1


def _require_hex(text: str, length: int) -> None:
    if not re.fullmatch(f"[0-9a-f]{{{2 * length}}}", text):
        raise BadReply("its key or share cannot be read.")
