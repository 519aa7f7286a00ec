"""The two kinds of thing that a server may ask. Each is the same for every client."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, Literal, NamedTuple, TypeVar

from fl_debias.data.dataset import Schema
from fl_debias.protocol.sums import S

A = TypeVar("A")
# Flower's types of message. Only for "train" is a busy client passed over.
Category = Literal["query", "train", "evaluate"]


class BadReply(Exception):
    """The reply is left out; the message says why."""


class Sizes(NamedTuple):
    """Rows of one client, or of several together."""

    train: int
    validation: int
    test: int


class Request(ABC, Generic[S]):
    """Answered by a sum over the clients."""

    category: ClassVar[Category] = "train"
    incidental: ClassVar[tuple[str, ...]] = ()  # fields that may be left empty, to the same effect
    is_free: ClassVar[bool] = False  # no record affects its reply, so it needs no noise

    @abstractmethod
    def layout(self, schema: Schema) -> S:
        """A reply with the right names and shapes. Its values do not count."""

    @abstractmethod
    def check(self, sums: S, sizes: Sizes) -> None:
        """Raise BadReply if clients with so many rows cannot have sent this."""


class Question(ABC, Generic[A]):
    """Answered by each client under its own name, because the answer cannot be a sum."""

    category: ClassVar[Category] = "query"
    is_bulky: ClassVar[bool] = False  # a message then holds one client's answer
    is_safe: ClassVar[bool] = False  # it may be answered under privacy.secure
    is_free: ClassVar[bool] = False  # and under privacy.epsilon, where its answer is public
    answer_type: type[A]

    @abstractmethod
    def check(self, answer: A) -> None:
        """Raise BadReply if the answer is impossible."""


def require_share(share: float) -> None:
    if not 0 < share < 1 + 1e-6:
        raise BadReply("it is empty, or claims more weight than all the clients have.")
