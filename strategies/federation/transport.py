"""How orders reach the clients: through Flower, or by a call in this process."""

from collections.abc import Callable, Collection, Mapping, Sequence

from fl_debias.base.tensors import Tensors
from fl_debias.protocol.envelopes import Order, Reply
from fl_debias.protocol.requests import Category
from strategies.federation.tally import Tally


class Transport:
    serialisation_seconds = 0.0  # the server's own

    def wait(self, may_lack_some: bool, show: Callable[[int], None]) -> None:
        """For the clients to connect. `show` is told how many have."""

    def absent(self) -> Collection[str]:
        """Those that are known to be away."""
        return ()

    def exchange(
        self, order: Order, category: Category, rows: Mapping[str, int], apart: bool, tally: Tally
    ) -> Tensors:
        """Give the tally a reply for each client in `rows`, and return its total.

        One reply may cover several clients. With `apart` none does, and they come in order.
        """
        raise NotImplementedError


class InlineTransport(Transport):
    def __init__(self, answer: Callable[[Order, Sequence[str]], Reply]) -> None:
        self.answer = answer

    def exchange(
        self, order: Order, category: Category, rows: Mapping[str, int], apart: bool, tally: Tally
    ) -> Tensors:
        for clients in [[name] for name in rows] if apart else [list(rows)]:
            tally.take(clients, self.answer(order, clients))
        return tally.total
