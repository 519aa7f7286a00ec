"""Ditto (Li et al., 2021): FedAvg, and a personal model that is pulled towards the global one."""

import copy

from pydantic import Field

from fl_debias.algorithms.base import Algorithm, Phase, Plugin, Settings
from fl_debias.algorithms.fedprox import Proximal
from fl_debias.models.split import SplitModel


class DittoSettings(Settings):
    mu: float = Field(default=0.1, ge=0)
    """The personal loss gains mu / 2 times the squared distance to the global weights."""


class Personal(Proximal):
    def __init__(self, model: SplitModel, mu: float) -> None:
        super().__init__(mu)
        self.model = copy.deepcopy(model)


class Ditto(Algorithm):
    settings_type = DittoSettings
    takes_dbe = False

    def plugins(self, model: SplitModel) -> dict[str, Plugin]:
        return {"personal": Personal(model, self.settings.mu)}

    def phases(self, model: SplitModel, plugins: dict[str, Plugin]) -> list[Phase]:
        personal = self.personal_model(model, plugins)
        return [
            Phase("personal", personal, personal.parameters(), [plugins["personal"]]),
            Phase("train", model, model.parameters()),
        ]

    def personal_model(self, model: SplitModel, plugins: dict[str, Plugin]) -> SplitModel:
        personal = plugins["personal"]
        assert isinstance(personal, Personal)
        return personal.model
