"""The server's side of secure sums. See fl_debias.protocol.secure for the steps."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from fl_debias.base import storage
from fl_debias.base.errors import RunError, UserError
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors
from fl_debias.folders.run import RunFolder
from fl_debias.preflight import roles
from fl_debias.protocol import masks
from fl_debias.protocol.envelopes import Dealt, Masking, Order, Reply
from fl_debias.protocol.ledger import Entry
from fl_debias.protocol.privacy import FEWEST, noise_makers
from fl_debias.protocol.requests import A, BadReply, Question, Request, Sizes
from fl_debias.protocol.secure import Deal, Offer, OfferKey, Shares, Unmask, majority
from fl_debias.protocol.sums import S, length
from strategies.federation.federation import Federation
from strategies.federation.journal import Journal, Kept, Lifting
from strategies.federation.tally import needed
from strategies.federation.transport import Transport

_WITHHELD = len(Sizes._fields)  # words at the end of a reply
_ROWS_WITHHELD = (
    "Some sums were over other sites than in the sites' first run. So that no subtraction shows "
    "one site's figures, the sites withheld a random part of their rows from those sums."
)


def federate(transport: Transport, folder: RunFolder) -> Federation:
    return (SecureFederation if folder.config().privacy.secure else Federation)(transport, folder)


class SecureFederation(Federation):
    def __init__(self, transport: Transport, folder: RunFolder) -> None:
        super().__init__(transport, folder)
        self._journal, self._fewest = Journal(folder), FEWEST

    def introduce(self, quorum: float | None) -> dict[str, Json]:
        offers = self._journal.offers()  # for the sites that are away now, and come back

        def note(asked: str, offer: Offer) -> None:
            self._require_name(asked, offer.name)
            offers[offer.name] = offer

        self.gather(OfferKey(), self.addresses(), "Start-up", note, quorum)
        self._journal.keep_offers(offers)
        self._fewest = max(FEWEST, *(offer.fewest for offer in offers.values()))
        self._briefing = replace(self._briefing, keys={n: o.key for n, o in offers.items()})
        return super().introduce(quorum)

    def gather(
        self,
        question: Question[A],
        clients: Sequence[str],
        what: str,
        note: Callable[[str, A], None],
        quorum: float | None = None,
    ) -> None:
        if question.is_safe:
            super().gather(question, clients, what, note, quorum)
        elif quorum != 0:
            raise UserError(f"{what} needs each client's own answer, which privacy.secure forbids.")

    def noise_makers(self, asked: int, quorum: float | None) -> int:
        return noise_makers(self._threshold(asked, self._quorum(quorum)), len(self._briefing.keys))

    def _threshold(self, asked: int, quorum: float) -> int:
        return max(self._fewest, majority(asked), needed(quorum, asked))

    def _add(
        self, request: Request[S], clients: Sequence[str], what: str, quorum: float
    ) -> tuple[Tensor | None, list[str]]:
        order = self._order(request, len(clients))
        with suppress(*() if quorum else (RunError, UserError)):
            return self._sum(request, order, list(clients), what, quorum)
        # Nothing depends on this sum, but the clients still need what the request brings them.
        silent = replace(order, masking=Masking("", []))
        _, heard = self._ask(silent, request.category, clients, what, 0, lambda *_: {})
        cause = (
            "it came too late to be in a secure sum. It has the model, but is not in its figures."
        )
        self.folder.record_absences(what, dict.fromkeys(heard, cause))
        return None, heard

    def _sum(
        self, request: Request[S], order: Order, clients: list[str], what: str, quorum: float
    ) -> tuple[Tensor, list[str]]:
        digest = masks.request_digest(order, request)
        place = self._journal.place(order, digest, clients, what)

        def finish(kept: Kept) -> tuple[Tensor, list[str]]:
            if kept.lifting:
                self._journal.keep(place, kept)
                kept = self._lifted(kept, kept.lifting, what)
            words, withheld = kept.words[:-_WITHHELD], kept.words[-_WITHHELD:]
            rows = Sizes(*(torch.tensor(self.rows(kept.heard)) - withheld).tolist())
            try:
                self._check(request, words, kept.heard, order.among, rows)
            except BadReply as cause:
                raise RunError(f"{what}: a reply was damaged, and of the sum: {cause}") from None
            self._journal.keep(place, kept)
            if withheld.any() and _ROWS_WITHHELD not in (notes := self.folder.notes()):
                storage.write_json(self.folder.notes_file, {"notes": [*notes, _ROWS_WITHHELD]})
            return words, kept.heard

        if kept := self._journal.recall(place):
            with suppress(RunError):  # or else all of those clients can give it anew
                return finish(kept)
        threshold = self._threshold(len(clients), quorum)
        if len(clients) < threshold:
            raise UserError(f"{what} would be a sum over fewer than {threshold} clients.")
        for earlier in self._journal.ledger.entries(digest):
            if set(earlier.clients) <= set(clients):
                clients, threshold = earlier.clients, len(earlier.clients)
                what += " (a secure sum that is repeated needs the same clients as before)"
                break
        if threshold == len(clients):
            return finish(self._from_all(request, order, digest, clients, what))
        return finish(self._from_enough(request, order, digest, clients, what, threshold))

    def _from_all(
        self, request: Request[S], order: Order, digest: str, clients: list[str], what: str
    ) -> Kept:
        # Once it is asked, the request is bound to these clients for good.
        if away := sorted(set(clients).intersection(self.transport.absent())):
            raise RunError(f"{what} needs all its clients, and lacks {', '.join(away)}.")
        masking = Masking(_nonce(), clients, {}, self._crowds())
        self._journal.ledger.add(digest, Entry(masking.nonce, clients))
        return Kept(*self._masked(request, replace(order, masking=masking), what, len(clients)))

    def _from_enough(
        self,
        request: Request[S],
        order: Order,
        digest: str,
        clients: list[str],
        what: str,
        threshold: int,
    ) -> Kept:
        deal, dealt = Deal(_nonce(), clients, threshold), dict[str, Dealt]()
        quorum = threshold / len(clients)
        self._gather(deal, request.category, clients, what, dealt.__setitem__, quorum)
        dealers = [name for name in clients if name in dealt]
        order = replace(order, masking=Masking(deal.nonce, dealers, dealt, self._crowds()))
        words, heard = self._masked(request, order, what, threshold)
        if heard != dealers:
            return self._from_enough(request, order, digest, heard, what, threshold)
        self._journal.ledger.add(digest, Entry(deal.nonce, heard))
        return Kept(words, heard, Lifting(deal, masks.occasion(order, digest)))

    def _crowds(self) -> list[list[str]]:
        return [crowd for crowd in roles(self.sizes, self.config.late_clients) if crowd]

    def _masked(
        self, request: Request[S], order: Order, what: str, threshold: int
    ) -> tuple[Tensor, list[str]]:
        assert order.masking is not None
        size, clients = length(request.layout(self.schema)) + _WITHHELD, order.masking.clients

        def accept(senders: list[str], reply: Reply) -> Tensors:
            return {"sums": self._words(senders, reply, size)}

        quorum = threshold / len(clients)
        total, heard = self._ask(order, request.category, clients, what, quorum, accept)
        return total["sums"], heard

    def _lifted(self, kept: Kept, lifting: Lifting, what: str) -> Kept:
        """Without the clients' own masks."""
        deal, heard, answers = lifting.deal, kept.heard, dict[str, Shares]()
        quorum = deal.threshold / len(heard)
        self.gather(Unmask(deal.nonce, heard), heard, what, answers.__setitem__, quorum)
        holders = list(answers)[: deal.threshold]

        def secret(name: str) -> bytes:
            shares = {holder: bytes.fromhex(answers[holder].shares[name]) for holder in holders}
            return masks.combine(shares, deal.clients)

        left = [(secret(name), False) for name in heard]
        return Kept(masks.add_masks(kept.words, left, lifting.occasion), heard)


def _nonce() -> str:
    return os.urandom(16).hex()
