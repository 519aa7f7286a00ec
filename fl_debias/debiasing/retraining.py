"""What fine-tuning and the baselines that retrain do to a model, on a client or centrally."""

from bise_pruning.finetune import finetune
from bise_pruning.samples import Samples
from bise_pruning.weights import GroupWeights
from fl_debias.data.inputs.augment import augmented
from fl_debias.debiasing.settings import BiseSettings, FinetuneStage
from fl_debias.debiasing.stages import Stage
from fl_debias.models.split import SplitModel


def recipe_of(stage: Stage, bise: BiseSettings) -> FinetuneStage:
    factor, recipe = 1 if stage.start else bise.reweighted_factor, bise.finetune
    return recipe.model_copy(
        update={"steps": recipe.steps * factor, "rounds": recipe.rounds * factor}
    )


def is_trained(stage: Stage, name: str) -> bool:
    """Whether this entry of the model's state may change."""
    return stage.trains == "all" or name.startswith("head.")


def retrain(
    model: SplitModel,
    stage: Stage,
    samples: Samples,
    weights: GroupWeights,
    recipe: FinetuneStage,
    steps: range,
) -> float:
    """Take these of the recipe's steps in place, and return their mean loss."""
    # BatchNorm statistics stay frozen, except in a model that has none yet.
    model.train(stage.start is None)
    if stage.trains == "head":
        model.extractor.requires_grad_(False)
    chances = weights.of(samples.labels, samples.biases)
    return finetune(model, augmented(samples, recipe.augment), chances, recipe, steps)
