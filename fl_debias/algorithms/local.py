"""No federation: each client trains alone."""

from fl_debias.algorithms.base import Algorithm


class Local(Algorithm):
    has_global_model = False
    takes_dbe = False

    def shares(self, name: str) -> bool:
        return False
