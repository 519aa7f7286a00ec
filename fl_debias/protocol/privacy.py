"""The privacy settings, and the runs that secure sums cannot protect."""

from functools import cached_property

from pydantic import Field

from fl_debias.base.errors import UserError
from fl_debias.base.settings import Settings
from fl_debias.protocol.private.accounting import Budget

FEWEST = 3  # of two, each could work out the other's part
MOST = 200  # every pair of clients has a mask of its own


class PrivacySettings(Settings):
    secure: bool = False
    """Mask every reply, so that the server learns only sums over three or more clients."""
    epsilon: float | None = Field(default=None, gt=0, le=1000)
    """Add noise, for [differential privacy](privacy.md#differential-privacy) of each record over
    the whole run. Smaller is more private; 1 is strong, and 8 is weak."""
    delta: float = Field(default=1e-5, ge=1e-12, lt=1)
    """The chance that this bound fails. It must be under one over the number of rows."""
    steps: int = Field(default=200, ge=1, le=10_000)
    """Training steps, which are spread over the rounds. Each is one exchange."""
    sampling: float = Field(default=0.05, gt=0, le=1)
    """Share of the training rows in a step, on average. It takes the place of batch sizes."""
    calibrates: bool = True
    """Spend a twentieth of the epsilon on calibrating each stage, and on its decision rule."""

    @property
    def is_private(self) -> bool:
        return self.epsilon is not None

    @cached_property
    def budget(self) -> Budget:
        assert self.epsilon is not None
        return Budget(self.epsilon, self.delta)


def noise_makers(in_sum: int, in_run: int) -> int:
    """Of so many clients in a secure sum, those whose noise is sure to stay secret.

    Fewer than half of the run's clients may tell the server theirs.
    """
    return max(1, in_sum - (in_run - 1) // 2)


def require_crowds(
    clients: int, held_out: int, late: int, participation: float, fewest: int = FEWEST
) -> None:
    """Late and held-out clients count apart, since subtraction tells their sums from the rest."""
    if clients > MOST:
        raise UserError(f"privacy.secure takes at most {MOST} clients, not {clients:,}.")
    members = clients - held_out - late
    for count, which in (
        (clients, "the run has"),
        (held_out or fewest, "data.holdout has"),
        (late or fewest, "late_clients is"),
        (members, "those that train are"),
        (max(1, round(participation * members)), f"participation={participation:g} samples"),
    ):
        if count < fewest:
            raise UserError(f"A secure sum needs at least {fewest} clients, and {which} {count}.")
