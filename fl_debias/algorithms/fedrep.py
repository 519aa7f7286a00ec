"""FedRep (Collins et al., 2021): a private head, trained first, then the shared extractor."""

from pydantic import Field

from fl_debias.algorithms.base import Phase, Plugin, Settings
from fl_debias.algorithms.fedper import FedPer
from fl_debias.models.split import SplitModel


class FedRepSettings(Settings):
    head_epochs: int = Field(default=1, ge=1)
    """Epochs of the head in each round."""


class FedRep(FedPer):
    settings_type = FedRepSettings
    takes_dbe = False

    def phases(self, model: SplitModel, plugins: dict[str, Plugin]) -> list[Phase]:
        return [
            Phase("head", model, model.head.parameters(), epochs=self.settings.head_epochs),
            Phase("train", model, model.extractor.parameters()),
        ]
