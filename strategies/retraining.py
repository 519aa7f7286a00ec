"""Plain averaging of local training: fine-tuning, baselines that retrain, and the identifier."""

from bise_pruning.structure import Plan
from fl_debias.base.tensors import WeightedMean, snapshot
from fl_debias.debiasing.settings import prepare_retraining
from fl_debias.models.split import SplitModel
from fl_debias.protocol.wire import Packet
from strategies.checks import require_numbers, require_tensors
from strategies.federation import Replies
from strategies.groups import Groups
from strategies.rounds import RoundStrategy
from strategies.session import Session


class _Averaging(RoundStrategy):
    shares: dict[str, float]
    trained: set[str]

    def check(self, client: str, reply: Packet) -> None:
        require_numbers(reply, "loss")
        require_tensors(reply, "model", {name: self.state[name].shape for name in self.trained})

    def aggregate(self, round_: int, replies: Replies) -> dict[str, float]:
        mean, loss = WeightedMean(), 0.0
        for client, reply in replies:
            mean.add(reply.sections["model"], self.shares[client])
            loss += reply.fields["loss"] * self.shares[client]
        self.state |= mean.result()
        return {"loss": loss / mean.total}


class Retraining(_Averaging):
    """Local steps on batches drawn by weight, averaged by each client's total weight."""

    route = "train.retrain"

    def __init__(
        self, session: Session, name: str, model: SplitModel, plan: Plan, groups: Groups
    ) -> None:
        self.recipe, self.plan, self.groups = session.config.bise.retraining(name), plan, groups
        super().__init__(session, name, self.recipe.federated_rounds, snapshot(model))
        self.shares, self.trained = groups.shares, prepare_retraining(model, name)

    def requests(self, round_: int) -> dict[str, Packet]:
        fields = {"name": self.name, "round": round_, "plan": self.plan}
        sections = {"model": self.state, "groups": self.groups.section}
        return {
            client: Packet(
                fields | {"batch_size": self.groups.batch_size(client, self.recipe.batch_size)},
                sections,
            )
            for client in self.shares
        }


class Identifier(_Averaging):
    """FedAvg from the start, stopped while the model knows little but the shortcut."""

    route = "train.identifier"

    def __init__(self, session: Session) -> None:
        rounds = session.config.bise.identifier_rounds
        super().__init__(session, "identifier", rounds, snapshot(session.initial_model()))
        self.shares = {client: session.sizes[client][0] for client in session.members}
        self.trained = set(self.state)

    def requests(self, round_: int) -> dict[str, Packet]:
        return dict.fromkeys(self.session.members, Packet({"round": round_}, {"model": self.state}))
