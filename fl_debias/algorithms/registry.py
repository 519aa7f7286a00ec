"""Find an algorithm by name, and add DBE to it."""

from pydantic import ConfigDict, field_validator

from fl_debias.algorithms.base import Algorithm, Plugin, ServerPlugin, Settings
from fl_debias.algorithms.dbe import Consensus, Dbe, DbeSettings
from fl_debias.algorithms.ditto import Ditto
from fl_debias.algorithms.fedadam import FedAdam
from fl_debias.algorithms.fedavgm import FedAvgM
from fl_debias.algorithms.fedgen import FedGen
from fl_debias.algorithms.fedper import FedPer
from fl_debias.algorithms.fedprox import FedProx
from fl_debias.algorithms.fedrep import FedRep
from fl_debias.algorithms.local import Local
from fl_debias.algorithms.moon import Moon
from fl_debias.algorithms.scaffold import Scaffold
from fl_debias.base.errors import UserError
from fl_debias.base.imports import import_attribute
from fl_debias.base.settings import one_of
from fl_debias.models.split import SplitModel

ALGORITHMS: dict[str, type[Algorithm]] = {
    "fedavg": Algorithm,
    "fedprox": FedProx,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "scaffold": Scaffold,
    "moon": Moon,
    "fedgen": FedGen,
    "fedper": FedPer,
    "fedrep": FedRep,
    "ditto": Ditto,
    "local": Local,
}


class AlgorithmSettings(Settings):
    """Keys other than `name` belong to the algorithm's own settings."""

    model_config = ConfigDict(extra="allow")

    name: str = "fedavg"
    """`fedavg`, `fedprox`, `fedavgm`, `fedadam`, `scaffold`, `moon`, `fedgen`, `fedper`,
    `fedrep`, `ditto`, `local`, or your own `module:attribute`."""

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        return name if ":" in name else one_of(name, ALGORITHMS)

    @property
    def kind(self) -> type[Algorithm]:
        found = ALGORITHMS.get(self.name) or import_attribute(self.name)
        if not (isinstance(found, type) and issubclass(found, Algorithm)):
            raise UserError(f"algorithm.name={self.name} is not a subclass of fl_debias.Algorithm.")
        return found

    def build(self) -> Algorithm:
        return self.kind(self.kind.settings_type.model_validate(self.model_extra))


def client_plugins(algorithm: Algorithm, dbe: DbeSettings, model: SplitModel) -> dict[str, Plugin]:
    plugins = algorithm.plugins(model)
    if dbe.enabled:
        plugins["dbe"] = Dbe(model.head.in_features, dbe)
    return {name: plugin.to(model.device) for name, plugin in plugins.items()}


def server_plugins(
    algorithm: Algorithm, dbe: DbeSettings, model: SplitModel
) -> dict[str, ServerPlugin]:
    plugins = algorithm.server_plugins(model)
    if dbe.enabled and dbe.mean_regularization:
        plugins["dbe"] = Consensus(model.head.in_features)
    return plugins
