"""The clients of a run, by stable name. The server learns what they hold only through this."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Generic, NamedTuple

import torch

from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors, section
from fl_debias.data.dataset import Schema
from fl_debias.folders.run import RunFolder
from fl_debias.protocol.envelopes import Briefing, Order, Reply, pack, unpack
from fl_debias.protocol.requests import A, BadReply, Question, Request, Sizes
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
        self._briefing = self._brief(None)

    def introduce(self, quorum: float | None) -> dict[str, Json]:
        """The clients' descriptions of their data."""
        descriptions = {}

        def note(asked: str, answer: Description) -> None:
            if self.config.sites and answer.name != asked:
                raise BadReply(f"its node config calls it '{answer.name}'.")
            descriptions[answer.name] = answer.data

        positions = [f"#{position}" for position in range(self.config.clients or 0)]
        self.gather(Describe(), self.config.sites or positions, "Start-up", note, quorum)
        return descriptions

    def agree(self, schema: Schema, sizes: dict[str, Sizes]) -> None:
        self.schema, self.sizes, self._briefing = schema, sizes, self._brief(asdict(schema))

    def total(
        self, request: Request[S], clients: Sequence[str], what: str, quorum: float | None = None
    ) -> Total[S]:
        """The sum of the clients' replies. `what` names the exchange in messages."""
        layout = request.layout(self.schema)
        size = length(layout)

        def accept(senders: list[str], reply: Reply) -> Tensors:
            words = reply.tensors.get("sums")
            if words is None or (words.shape, words.dtype) != ((size,), torch.long):
                raise BadReply("its reply is empty, or does not have the shape that was asked for.")
            if not fits(words, len(senders), len(clients)):
                raise BadReply("its reply is out of range.")
            request.check(decode(words, layout), self.rows(senders))
            self.bytes_sent += len(senders) * words.nbytes
            return {"sums": words}

        total, heard = self._ask(request, clients, what, quorum, accept)
        return Total(decode(total["sums"] if heard else torch.zeros(size).long(), layout), heard)

    def gather(
        self,
        question: Question[A],
        clients: Sequence[str],
        what: str,
        note: Callable[[str, A], None],
        quorum: float | None = None,
    ) -> None:
        """Pass each client's own answer to `note`: for the few things that cannot be a sum."""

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

        self._ask(question, clients, what, quorum, accept)

    def rows(self, clients: Sequence[str]) -> Sizes:
        return Sizes(*map(sum, zip(*(self.sizes[name] for name in clients), strict=True)))

    def _ask(
        self,
        asked: Request[S] | Question[A],
        clients: Sequence[str],
        what: str,
        quorum: float | None,
        accept: Callable[[list[str], Reply], Tensors],
    ) -> tuple[Tensors, list[str]]:
        order = Order(self._briefing, type(asked).__name__, *pack(asked), among=len(clients))
        tally = Tally(what, len(clients), self.config.quorum if quorum is None else quorum, accept)
        rows = {name: self.sizes[name].train if self.sizes else 1 for name in clients}
        apart = isinstance(asked, Question) and asked.is_bulky
        total = self.transport.exchange(order, asked.category, rows, apart, tally)
        self.bytes_sent += len(tally.heard) * sum(t.nbytes for t in order.tensors.values())
        if tally.causes:
            self.folder.record_absences(what, tally.causes)
        heard = set(tally.heard)
        return total, [name for name in clients if name in heard]

    def _brief(self, schema: Json | None) -> Briefing:
        config, folder = self.config.model_dump(mode="json", exclude={"coordinator"}), self.folder
        if self.config.is_deployed:
            return Briefing(config, schema, identity=folder.identity(), edition=folder.editions())
        return Briefing(config, schema, state_root=str(folder.clients))
