"""The federated mask search.

With the sampled schedule a round is one step of the central search: clients send the gradient
of their part of the batch, and the server takes the step. No client's masks can drift towards
its own labels, which is what keeps the search stable. With the epochs schedule each client
makes a pass of its own, and the server averages the masks.
"""

import hashlib
from dataclasses import asdict

import safetensors.torch
from torch import Tensor

from bise_pruning.masks import Masks
from bise_pruning.structure import Structure
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors, WeightedMean, snapshot
from fl_debias.models.split import SplitModel
from fl_debias.protocol.wire import Packet
from strategies.checks import require_numbers, require_tensors, shapes_of
from strategies.federation import Replies
from strategies.groups import Groups
from strategies.rounds import RoundStrategy
from strategies.session import Session

_BEST = "best-logits"


class MaskStrategy(RoundStrategy):
    route = "train.search"

    def __init__(
        self, session: Session, model: SplitModel, structure: Structure, groups: Groups
    ) -> None:
        self.settings, self.structure, self.groups = session.config.bise, structure, groups
        self.masks = Masks(
            structure.units, model.head.in_features, groups.counts.shape[1:], self.settings
        )
        super().__init__(session, "search", self.settings.rounds, snapshot(self.masks))
        self.frozen = snapshot(model)
        self.digest = hashlib.sha256(safetensors.torch.save(self.frozen)).hexdigest()[:16]
        self.holders: set[str] = set()  # who has the frozen model on disk

    def search(self) -> Tensor:
        state = self.run()
        return self.structure.mask(state.get(_BEST, state["logits"]))

    def requests(self, round_: int) -> dict[str, Packet]:
        if self.settings.trains_probes(round_):
            requests = self._requests("probes", round_)
            replies = self.session.federation.ask(
                self.route, requests, "Probe training", self.check
            )
            self.state |= {
                k: v for k, v in self._average(replies)[0].items() if k.startswith("probes.")
            }
        return self._requests(
            "gradient" if self.settings.schedule == "sampled" else "epoch", round_
        )

    def check(self, client: str, reply: Packet) -> None:
        require_numbers(reply, *reply.fields)
        require_tensors(reply, "masks", shapes_of(self.masks.state_dict()), all_of_them=False)
        self.holders.add(client)

    def aggregate(self, round_: int, replies: Replies) -> dict[str, float]:
        mean, loss = self._average(replies)
        if self.settings.schedule == "sampled":
            self.masks.load_state_dict(self.state, strict=False)
            for name, parameter in self.masks.named_parameters():
                parameter.grad = mean.get(name)
            self.masks.step(self.settings.steps)
            mean = snapshot(self.masks)
        self.state |= mean

        kept = float(self.structure.mask(self.state["logits"]).float().mean())
        metrics = {"loss": loss, "tau": self.settings.tau(round_), "kept": kept}
        if self.settings.validates(round_):
            metrics["validation_accuracy"] = score = self._validate(round_)
            if score >= self.notes.get("best", 0):
                self.notes["best"], self.state[_BEST] = score, self.state["logits"].clone()
        return metrics

    def _requests(self, task: str, round_: int) -> dict[str, Packet]:
        # With the sampled schedule, the optimiser's state is the server's alone.
        learnt = dict(self.masks.named_parameters())
        needed = learnt if self.settings.schedule == "sampled" else self.masks.state_dict()
        sections = {
            "masks": {name: self.state[name] for name in needed},
            "groups": self.groups.section,
        }
        fields: Json = {"task": task, "round": round_, "digest": self.digest}
        # A client that fails to answer may have lost the model, and gets it again.
        model, holders, self.holders = Packet(), self.holders, set()
        if not holders >= self.groups.shares.keys():
            model = Packet({"structure": asdict(self.structure)}, {"model": self.frozen})

        def request(client: str) -> Packet:
            extra = Packet() if client in holders else model
            own = {"batch_size": self.groups.batch_size(client, self.settings.batch_size)}
            return Packet(fields | own | extra.fields, sections | extra.sections)

        return {client: request(client) for client in self.groups.shares}

    def _average(self, replies: Replies) -> tuple[Tensors, float]:
        """By each client's total weight, not its size: that is its share of the central loss."""
        mean, loss = WeightedMean(), 0.0
        for client, reply in replies:
            mean.add(reply.sections["masks"], self.groups.shares[client])
            loss += reply.fields.get("loss", 0.0) * self.groups.shares[client]
        return mean.result(), loss / mean.total

    def _validate(self, round_: int) -> float:
        requests = self._requests("validate", round_)
        replies = list(self.session.federation.ask(self.route, requests, "Validation", self.check))
        hits, total = (sum(r.fields[key] for _, r in replies) for key in ("hits", "total"))
        return hits / total if total else 0.0
