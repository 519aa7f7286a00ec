"""Split privacy.epsilon among all that a run will ask for, and find the noise for each release.

The split follows from the settings alone, so a resumed run asks for the same again.
"""

from fl_debias.config.model import Config
from fl_debias.debiasing.retraining import recipe_of
from fl_debias.debiasing.stages import GLOBAL, Stage, later_stages

# Shares of what a training row may pay. Those that a run does not need go to the others.
_WEIGHTS = {
    "values": 6,
    "groups": 2,
    "centre": 6,
    "features": 2,
    "train": 55,
    "search": 8,
    "finetune": 30,
    "thresholds": 15,
    "decision": 5,
}
_OTHER_PHASE = 15
_PLANNED = 0.99  # the rest pays for a step that must be done anew, after a damaged checkpoint


def noise_for(config: Config, purpose: str, sampling: float = 1.0, share: float = 1.0) -> float:
    """For one of a purpose's releases, or for a `share` of one."""
    budget = config.privacy.budget
    cost = _PLANNED * budget.allowance * share_of_one(config, purpose) * share
    return budget.noise_for(cost, sampling)


def share_of_one(config: Config, purpose: str) -> float:
    """`purpose` is a stage's name, or values, groups, centre, features, decision or hits."""
    stages = [GLOBAL, *later_stages(config.bise if config.debiases else None, config.thresholds)]
    if purpose == "hits":  # validation and test rows pay for nothing else
        return 1 / len(stages)
    releases = {
        "values": ("values", 2 * measures_values(config)),
        "groups": ("groups", 1),
        "centre": ("centre", config.model.name == "linear"),
        "features": ("features", config.rounds * pulls_means(config)),
        "decision": ("decision", len(stages) * calibrates(config)),
    } | {stage.name: (stage.phase, steps_of(config, stage)) for stage in stages}
    total = sum(_WEIGHTS.get(kind, _OTHER_PHASE) for kind, count in releases.values() if count)
    kind, count = releases[purpose]
    return _WEIGHTS.get(kind, _OTHER_PHASE) / total / count


def steps_of(config: Config, stage: Stage) -> int:
    """The releases that make a stage's model."""
    steps = {"train": config.privacy.steps * bool(config.rounds), "thresholds": 1}
    if config.bise.where == "federated":
        steps |= {"search": config.bise.steps, "finetune": recipe_of(stage, config.bise).steps}
    return (stage.releases or 0) if stage.module else steps.get(stage.phase, 0)


def pulls_means(config: Config) -> bool:
    """A linear model's features are fixed, and centred already."""
    return config.dbe.enabled and config.dbe.mean_regularization and config.model.name != "linear"


def measures_values(config: Config) -> bool:
    data = config.data
    return data.name in ("table", "text", "arrays") or data.task == "number" or bool(data.features)


def calibrates(config: Config) -> bool:
    return config.privacy.calibrates and config.data.task != "number"
