"""The clients of a run, by stable name. The server learns what they hold only through this."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors, section
from fl_debias.data.dataset import Schema
from fl_debias.folders.run import RunFolder
from fl_debias.protocol.envelopes import Briefing, Order, Reply, pack, unpack
from fl_debias.protocol.masks import request_digest
from fl_debias.protocol.private.account import DIGEST_LENGTH, Account
from fl_debias.protocol.releases import Estimate, Release
from fl_debias.protocol.requests import A, BadReply, Category, Question, Request, Sizes
from fl_debias.protocol.startup import Describe, Description
from fl_debias.protocol.sums import S, decode, fits, length
from strategies.federation.tally import Tally
from strategies.federation.transport import Transport


class Total(NamedTuple, Generic[S]):
    sums: S
    heard: list[str]  # the clients behind them


class Federation:
    schema: Schema

    def __init__(self, transport: Transport, folder: RunFolder) -> None:
        self.transport, self.folder, self.config = transport, folder, folder.config()
        self.sizes: dict[str, Sizes] = {}
        self.bytes_sent = 0  # of tensors, both ways, as if each client had a message of its own
        self._briefing = self._brief()

    def introduce(self, quorum: float | None) -> dict[str, Json]:
        """The clients' descriptions of their data."""
        descriptions = {}

        def note(asked: str, answer: Description) -> None:
            self._require_name(asked, answer.name)
            descriptions[answer.name] = answer.data

        self.gather(Describe(), self.addresses(), "Start-up", note, quorum)
        return descriptions

    def agree(self, schema: Schema, sizes: dict[str, Sizes]) -> None:
        self.schema, self.sizes = schema, sizes
        self._briefing = replace(self._briefing, agreed=asdict(schema))

    def total(
        self, request: Request[S], clients: Sequence[str], what: str, quorum: float | None = None
    ) -> Total[S]:
        """The sum of the clients' replies. `what` names the exchange in messages."""
        if isinstance(request, Release) and request.noise:
            self._charge(request)
        layout = request.layout(self.schema)
        words, heard = self._add(request, clients, what, self._quorum(quorum))
        words = torch.zeros(length(layout), dtype=torch.long) if words is None else words
        return Total(decode(words, layout), heard)

    def estimate(
        self, release: Release, clients: Sequence[str], what: str, quorum: float | None = None
    ) -> Estimate:
        """The sum in its own units, with the variance of its noise."""
        sums, heard = self.total(release, clients, what, quorum)
        parts = release.unscaled(sums)
        variance = release.noise**2 * len(heard) / self.noise_makers(len(clients), quorum)
        return Estimate(
            parts, {k: variance and variance / release.gain(k) ** 2 for k in parts}, heard
        )

    def gather(
        self,
        question: Question[A],
        clients: Sequence[str],
        what: str,
        note: Callable[[str, A], None],
        quorum: float | None = None,
    ) -> None:
        """Pass each client's own answer to `note`: for the few things that cannot be a sum."""
        self._gather(question, question.category, clients, what, note, self._quorum(quorum))

    def rows(self, clients: Sequence[str]) -> Sizes:
        return Sizes(*map(sum, zip(*(self.sizes[name] for name in clients), strict=True)))

    def noise_makers(self, asked: int, quorum: float | None) -> int:
        """Among how many clients a release's noise is shared."""
        return 1

    def _charge(self, release: Release) -> None:
        """Before it is asked for, so that no client has spent more than the run reports."""
        account = Account(self.folder.account_file)
        account.add(request_digest(self._order(release, 0), release)[:DIGEST_LENGTH], release)
        account.require_within(self.config.privacy.budget)
        account.save(self.config.is_deployed)

    def _add(
        self, request: Request[S], clients: Sequence[str], what: str, quorum: float
    ) -> tuple[Tensor | None, list[str]]:
        size = length(request.layout(self.schema))

        def accept(senders: list[str], reply: Reply) -> Tensors:
            words = self._words(senders, reply, size)
            self._check(request, words, senders, len(clients), self.rows(senders))
            return {"sums": words}

        order = self._order(request, len(clients))
        total, heard = self._ask(order, request.category, clients, what, quorum, accept)
        return total.get("sums"), heard

    def _words(self, senders: list[str], reply: Reply, size: int) -> Tensor:
        words = reply.tensors.get("sums")
        if words is None or (words.shape, words.dtype) != ((size,), torch.long):
            raise BadReply("its reply is empty, or does not have the shape that was asked for.")
        self.bytes_sent += len(senders) * words.nbytes
        return words

    def _check(
        self, request: Request[S], words: Tensor, senders: list[str], among: int, rows: Sizes
    ) -> None:
        if not fits(words, len(senders), among):
            raise BadReply("its reply is out of range.")
        request.check(decode(words, request.layout(self.schema)), rows)

    def _gather(
        self,
        question: Question[A],
        category: Category,
        clients: Sequence[str],
        what: str,
        note: Callable[[str, A], None],
        quorum: float,
    ) -> None:
        def accept(senders: list[str], reply: Reply) -> Tensors:
            for position, name in enumerate(senders):
                tensors = section(str(position), reply.tensors)
                try:
                    answer = unpack(question.answer_type, reply.answers[name], tensors)
                except (KeyError, TypeError, ValueError) as error:
                    raise BadReply("its reply cannot be read.") from error
                question.check(answer)
                self.bytes_sent += sum(tensor.nbytes for tensor in tensors.values())
                note(name, answer)
            return {}

        order = self._order(question, len(clients))
        self._ask(order, category, clients, what, quorum, accept, question.is_bulky)

    def _ask(
        self,
        order: Order,
        category: Category,
        clients: Sequence[str],
        what: str,
        quorum: float,
        accept: Callable[[list[str], Reply], Tensors],
        apart: bool = False,
    ) -> tuple[Tensors, list[str]]:
        tally = Tally(what, len(clients), quorum, accept)
        rows = {name: self.sizes[name].train if self.sizes else 1 for name in clients}
        total = self.transport.exchange(order, category, rows, apart, tally)
        self.bytes_sent += len(tally.heard) * sum(t.nbytes for t in order.tensors.values())
        if tally.causes:
            self.folder.record_absences(what, tally.causes)
        heard = set(tally.heard)
        return total, [name for name in clients if name in heard]

    def _order(self, asked: Request[S] | Question[A], among: int) -> Order:
        return Order(self._briefing, type(asked).__name__, *pack(asked), among=among)

    def _quorum(self, quorum: float | None) -> float:
        return self.config.quorum if quorum is None else quorum

    def addresses(self) -> list[str]:
        return self.config.sites or [f"#{at}" for at in range(self.config.clients or 0)]

    def _require_name(self, asked: str, name: str) -> None:
        if self.config.sites and name != asked:
            raise BadReply(f"its node config calls it '{name}'.")

    def _brief(self) -> Briefing:
        config, folder = self.config.model_dump(mode="json", exclude={"coordinator"}), self.folder
        if self.config.is_deployed:
            return Briefing(config, None, identity=folder.identity(), edition=folder.editions())
        return Briefing(config, None, state_root=str(folder.clients))
