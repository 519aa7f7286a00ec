"""The privacy settings, and the runs that secure sums cannot protect."""

from fl_debias.base.errors import UserError
from fl_debias.base.settings import Settings

FEWEST = 3  # of two, each could work out the other's part
MOST = 200  # every pair of clients has a mask of its own


class PrivacySettings(Settings):
    secure: bool = False
    """Mask every reply, so that the server learns only sums over three or more clients."""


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
