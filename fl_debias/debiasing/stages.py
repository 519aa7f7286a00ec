"""Every model that a run can make, in the order in which it makes them."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Literal

from fl_debias.debiasing.settings import BiseSettings


@dataclass(frozen=True)
class Stage:
    name: str  # in settings, file names and summary.json
    title: str
    start: str | None  # the stage that it begins from; None for the initial weights
    # What makes it: a key of PHASES in the server's pipeline, or a module that has both sides of
    # a phase, as `make` and `HANDLERS`.
    phase: str
    # A baseline has none: it runs if `bise.baselines` names it, and is scored but not stored.
    is_enabled: Callable[[BiseSettings], bool] | None = None
    trains: Literal["all", "head"] = "all"  # in the phase "finetune"
    releases: int | None = None  # how many a module's phase asks for; None rules out an epsilon

    @property
    def module(self) -> ModuleType | None:
        return importlib.import_module(self.phase) if "." in self.phase else None

    @property
    def is_baseline(self) -> bool:
        return self.is_enabled is None


GIVEN = Stage("given", "given", None, "given", lambda bise: False)  # what `evaluate` scores
GLOBAL = Stage("global", "global", None, "train", lambda bise: True)
PRUNED = Stage("pruned", "pruned", GLOBAL.name, "search", lambda bise: True)
# It starts from whichever stage would be chosen without it, and is no part of BISE.
THRESHOLDED = Stage("thresholded", "thresholded", GLOBAL.name, "thresholds", lambda bise: False)
# The global model under the later stages' rule of decision, so that they are compared fairly.
MOVED = Stage("moved", "global, line moved", GLOBAL.name, "moved")
STAGES = {
    stage.name: stage
    for stage in (
        GIVEN,
        GLOBAL,
        PRUNED,
        Stage("finetuned", "fine-tuned", PRUNED.name, "finetune", lambda b: b.finetune.enabled),
        THRESHOLDED,
        MOVED,
        Stage("random", "random pruning", GLOBAL.name, "random"),
        Stage("magnitude", "magnitude pruning", GLOBAL.name, "magnitude"),
        Stage("last-layer", "last-layer retraining", GLOBAL.name, "finetune", trains="head"),
        Stage("finetune-only", "fine-tuning without pruning", GLOBAL.name, "finetune"),
        Stage("reweighted", "reweighted training from scratch", None, "finetune"),
    )
}


def stored_stages() -> list[str]:
    """Those whose models are kept, for users to load."""
    return [name for name, stage in STAGES.items() if not stage.is_baseline]


def debiasing_stages(bise: BiseSettings) -> Iterator[Stage]:
    """Those that BISE adds under these settings."""
    for stage in STAGES.values():
        is_wanted = stage.is_enabled(bise) if stage.is_enabled else stage.name in bise.baselines
        if is_wanted and stage is not GLOBAL:
            yield stage


def later_stages(bise: BiseSettings | None, thresholds: bool) -> list[Stage]:
    """All that follow the global model. `bise` is None where it does not run."""
    wanted = [*(debiasing_stages(bise) if bise else ()), *[THRESHOLDED] * thresholds]
    return [stage for stage in STAGES.values() if stage in wanted]
