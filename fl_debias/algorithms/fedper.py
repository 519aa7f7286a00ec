"""FedPer (Arivazhagan et al., 2019): each client keeps its own head."""

from fl_debias.algorithms.base import Algorithm


class FedPer(Algorithm):
    has_global_model = False

    def shares(self, name: str) -> bool:
        return not name.startswith("head.")
