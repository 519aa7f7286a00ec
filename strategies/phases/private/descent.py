"""DP-SGD across the clients: they send noised sums of gradients, and the server takes each step."""

from collections.abc import Callable

import torch
from torch import Tensor

from fl_debias.base.tensors import Tensors, prefixed, section, snapshot
from fl_debias.debiasing.retraining import is_trained
from fl_debias.debiasing.stages import Stage
from fl_debias.folders.checkpoints import Checkpoint, Checkpoints
from fl_debias.protocol.private.releases import LARGEST_LOSS, NoisyGradient
from strategies.phases.private.budget import steps_of
from strategies.phases.private.draws import Draw
from strategies.session import Made, Session


class Descent:
    """Every step has a checkpoint. A step that is asked for again then costs nothing."""

    def __init__(self, session: Session, stage: Stage, made: Made) -> None:
        self.session, self.stage, self.made = session, stage, made
        self.steps = steps_of(session.config, stage)
        self.learnt = {
            name: own
            for name, own in made.model.named_parameters()
            if own.requires_grad and is_trained(stage, name)
        }
        self._checkpoints = Checkpoints(session.folder.checkpoints / f"{stage.name}-steps")
        self.now = self._checkpoints.latest() or Checkpoint(0, {})
        made.model.load_state_dict(section("model", self.now.state), strict=False)

    def run(
        self,
        name: str,
        rounds: int,
        optimizer: torch.optim.Optimizer,
        step: Callable[[int, bool], None],
    ) -> None:
        """`step` gets the round, and whether it is the round's first. It calls `take`."""
        now, self._optimizer = self.now, optimizer
        for key, own in self.learnt.items():
            optimizer.state[own] = section(f"optimizer/{key}", now.state)

        def catch_up(round_: int) -> dict[str, float]:
            first, last = ((round_ - before) * self.steps // rounds for before in (1, 0))
            while now.round < last:
                now.round += 1
                if is_first := now.round == first + 1:
                    now.notes["loss"] = 0.0
                step(round_, is_first)
                self._checkpoints.save(now)
            return {"loss": max(0.0, now.notes["loss"] / (last - first))}

        self.session.run_rounds(name, rounds, Checkpoint(0, {}), lambda at, _: catch_up(at.round))
        catch_up(rounds)  # if the last step's checkpoint was damaged

    def take(
        self, lr: float, draw: Draw, offsets: Tensor, consensus: Tensor, counts_hits: bool = False
    ) -> Tensors:
        """Ask for a gradient, and follow it. Returns the sums."""
        session, now, weights = self.session, self.now, snapshot(self.made.model)
        every_name = self.made.model.named_parameters(remove_duplicate=False)
        tied = {name for name, own in every_name if any(own is p for p in self.learnt.values())}
        request = NoisyGradient(
            stage=self.stage.name,
            step=now.round,
            plan=self.made.plan,
            trained={name: weights[name] for name in self.learnt},
            fixed={name: own for name, own in weights.items() if name not in tied},
            offsets=offsets,
            consensus=consensus,
            counts_hits=counts_hits,
            **draw.fields,
        )
        sums, _, heard = session.federation.estimate(
            request, session.members, f"Step {now.round} of '{self.stage.name}'"
        )
        rows, clip = draw.rows * len(heard) / len(session.members), session.config.train.clip or 1
        for name, own in self.learnt.items():
            own.grad = torch.empty_like(own).copy_(sums[f"gradient/{name}"] * (clip / rows))
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()

        for name, own in self.learnt.items():
            now.state[f"model/{name}"] = own.detach()
            now.state |= prefixed(f"optimizer/{name}", self._optimizer.state[own])
        now.notes["loss"] += float(sums["loss"]) * LARGEST_LOSS / rows
        return sums
