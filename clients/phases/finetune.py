"""A client's part in a round of fine-tuning, or of a baseline that retrains."""

from bise_pruning.finetune.sampling import Sampling
from bise_pruning.finetune.worst_group import count_hits
from clients.node.client import Client
from clients.phases.groups import Groups
from fl_debias.base.tensors import snapshot
from fl_debias.data.inputs.augment import augmented
from fl_debias.debiasing.retraining import recipe_of, retrain
from fl_debias.debiasing.stages import STAGES
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.finetune import CountHits, Finetune, GroupHits


def finetune(client: Client, request: Finetune) -> ModelSums:
    stage, groups = STAGES[request.stage], Groups(client, request.counts)
    model = client.model_of(request.trained | request.fixed, request.plan)
    recipe = recipe_of(stage, client.config.bise)
    sampling = Sampling.of(groups.counts, groups.weights, recipe, client.run.schema.task)
    sampling = sampling.emphasised(request.emphasis)
    groups.weights = sampling.weights  # so that its batch and its share follow what is drawn
    recipe = recipe.model_copy(update={"batch_size": groups.batch_size(recipe.batch_size)})
    # With several clients the server moves the weights, between rounds.
    follows_errors = client.config.goal == "worst-group" and client.config.bise.where == "central"
    with client.seeded(request.round, stage.name):
        steps = recipe.steps_of(request.round)
        loss = retrain(model, stage, groups.data.train, sampling, recipe, steps, follows_errors)
    return ModelSums.of(request.trained, snapshot(model), loss, groups.share_of_weight)


def hits(client: Client, request: CountHits) -> GroupHits:
    model, groups = client.model_of(request.model, request.plan), Groups(client, request.counts)
    samples = augmented(groups.data.train, client.config.bise.finetune.augment)
    with client.seeded(request.round, request.stage, "hits"):
        return GroupHits(count_hits(model, samples, request.counts))
