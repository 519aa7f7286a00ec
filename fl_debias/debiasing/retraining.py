"""What fine-tuning and the baselines that retrain do to a model, on a client or centrally."""

from bise_pruning.finetune.loop import finetune
from bise_pruning.finetune.sampling import Sampling
from bise_pruning.samples.indexed import Samples
from fl_debias.data.inputs.augment import augmented
from fl_debias.debiasing.settings import BiseSettings, FinetuneStage
from fl_debias.debiasing.stages import Stage
from fl_debias.models.modes import train_mode
from fl_debias.models.split import SplitModel


def recipe_of(stage: Stage, bise: BiseSettings) -> FinetuneStage:
    factor, recipe = 1 if stage.start else bise.reweighted_factor, bise.finetune
    rounds = 1 if bise.where == "central" else recipe.rounds * factor
    return recipe.model_copy(update={"steps": recipe.steps * factor, "rounds": rounds})


def is_trained(stage: Stage, name: str) -> bool:
    """Whether this entry of the model's state may change."""
    return stage.trains == "all" or name.startswith("head.")


def retrain(
    model: SplitModel,
    stage: Stage,
    samples: Samples,
    sampling: Sampling,
    recipe: FinetuneStage,
    steps: range,
    follows_errors: bool = False,
) -> float:
    """Take these of the recipe's steps in place, and return their mean loss."""
    # BatchNorm statistics stay frozen, except in a model that has none yet.
    model.eval()
    if stage.start is None:
        train_mode(model)
    if stage.trains == "head":
        model.extractor.requires_grad_(False)
    samples = augmented(samples, recipe.augment)
    return finetune(model, "head", samples, sampling, recipe, steps, follows_errors=follows_errors)
