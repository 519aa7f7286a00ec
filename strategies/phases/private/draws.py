"""Which records a step draws. A rare group cannot be drawn more, so common ones are drawn less."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fl_debias.debiasing.stages import Stage
from strategies.phases.private.budget import noise_for, share_of_one, steps_of
from strategies.session import Session

_ROWS_TO_NOISE = 100  # fewer rows than so many times a whole phase's noise teach a model little


@dataclass(frozen=True)
class Draw:
    rate: float
    chances: Tensor  # by group, as a share of the rate
    noise: float
    rows: float  # that all the clients are expected to draw

    @classmethod
    def of(cls, session: Session, stage: Stage, weights: Tensor) -> "Draw":
        """In proportion to the groups' `weights`, unless a tiny group would leave too few rows."""
        config, budget = session.config, session.config.privacy.budget
        # A row with several answers is a part of a row in each of their groups.
        counts = session.counts.double() / len(session.federation.schema.task.tables(weights))
        share = share_of_one(config, stage.name) * steps_of(config, stage)
        fewest = _ROWS_TO_NOISE * budget.noise_for(share * budget.allowance)
        chances = (weights / weights.max()).double()
        while (pool := float((chances * counts).sum())) < fewest and chances.min() < 1:
            chances = (1.25 * chances).clamp(1e-9, 1)
        rate = float(f"{min(1, config.privacy.sampling * float(counts.sum()) / pool):.3g}")
        return cls(rate, chances, noise_for(config, stage.name, rate), rate * pool)

    @property
    def fields(self) -> dict[str, Any]:
        """Of a request."""
        return {"rate": self.rate, "chances": self.chances, "noise": self.noise}
