"""Training the global model, and the warm-up that some plug-ins start from."""

from dataclasses import dataclass

from fl_debias.base.tensors import Tensors
from fl_debias.data.dataset import Schema
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.requests import BadReply, Question, Request, Sizes, require_share
from fl_debias.protocol.scoring import require_hits
from fl_debias.protocol.sums import Count, Counts, Number, Numbers, Sum, zeros

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class ReportSums(Sum):
    """What plug-ins report, under PLUG-IN/NAME. A client may leave any report out."""

    values: Numbers  # times the share
    shares: Numbers  # of those who gave each

    @classmethod
    def of(cls, reports: Tensors, shapes: Shapes, share: float) -> "ReportSums":
        values = {name: zeros(*shape) for name, shape in shapes.items()}
        values |= {name: report.double() * share for name, report in reports.items()}
        return cls(values, {name: zeros().double() + share * (name in reports) for name in shapes})

    def mean(self) -> Tensors:
        return {k: (v / self.shares[k]).float() for k, v in self.values.items() if self.shares[k]}


@dataclass(frozen=True)
class TrainSums(Sum):
    model: ModelSums
    reports: ReportSums
    # Hits and rows for the model that came in: the shared one by group, and the clients' own.
    test: Counts
    personal: Counts
    saved: Count = 0  # clients that keep private state
    training_seconds: Number = 0.0
    evaluation_seconds: Number = 0.0
    serialisation_seconds: Number = 0.0


@dataclass(frozen=True)
class Train(Request[TrainSums]):
    """How training on the site's rows changed the model's weights, and how well the model did.

    The incoming model is scored first, so that a round takes one exchange.
    """

    round: int
    shared: Tensors
    unshared: Tensors  # the start for clients that have none of their own yet
    broadcast: Tensors  # the server plug-ins' state
    reports: Shapes
    rows: int  # of all the clients asked
    versions: dict[str, int]  # the private state to start from
    scores: bool
    keeps_update: bool  # for `OwnUpdate`

    def layout(self, schema: Schema) -> TrainSums:
        reports = ReportSums.of({}, self.reports, 0)
        return TrainSums(ModelSums(self.shared), reports, zeros(2, *schema.group_shape), zeros(2))

    def check(self, sums: TrainSums, sizes: Sizes) -> None:
        require_share(sums.model.share)
        require_hits(sums.personal, sizes.test * self.scores)
        require_hits(sums.test, sizes.test * self.scores)


@dataclass(frozen=True)
class WarmUp(Request[ReportSums]):
    """What the plug-ins report after one plain epoch: for DBE, the rows' mean features."""

    model: Tensors
    plugins: list[str]
    broadcast: Tensors
    reports: Shapes
    rows: int
    keeps_update: bool

    def layout(self, schema: Schema) -> ReportSums:
        return ReportSums.of({}, self.reports, 0)

    def check(self, sums: ReportSums, sizes: Sizes) -> None:
        if not all(0 <= share < 1 + 1e-6 for share in sums.shares.values()):
            raise BadReply("it claims an impossible weight.")


@dataclass(frozen=True)
class ClientUpdate:
    weights: Tensors
    reports: Tensors


@dataclass(frozen=True)
class OwnUpdate(Question[ClientUpdate]):
    """A client's last update, only for a server plug-in that overrides `collect`."""

    answer_type = ClientUpdate
    is_bulky = True

    weights: Shapes
    reports: Shapes

    def check(self, answer: ClientUpdate) -> None:
        if answer.weights.keys() != self.weights.keys():
            raise BadReply("its update has other weights than the model.")
        for tensors, shapes in ((answer.weights, self.weights), (answer.reports, self.reports)):
            for name, tensor in tensors.items():
                if tensor.shape != shapes.get(name) or tensor.isnan().any():
                    raise BadReply(f"its '{name}' is unexpected, has another shape, or holds NaN.")
