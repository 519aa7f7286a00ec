"""A client's part in a round of fine-tuning, or of a baseline that retrains."""

from bise_pruning.surgery import cut
from clients.node.client import Client
from clients.phases.identifier import Groups
from fl_debias.base.tensors import snapshot
from fl_debias.debiasing.retraining import recipe_of, retrain
from fl_debias.debiasing.stages import STAGES
from fl_debias.protocol.averaging import ModelSums
from fl_debias.protocol.finetune import Finetune


def finetune(client: Client, request: Finetune) -> ModelSums:
    stage, groups = STAGES[request.stage], Groups(client, request.counts)
    model = cut(client.run.skeleton, request.plan).placed(client.run.device)
    model.load_state_dict(request.trained | request.fixed)
    recipe = recipe_of(stage, client.config.bise)
    recipe = recipe.model_copy(update={"batch_size": groups.batch_size(recipe.batch_size)})
    with client.seeded(request.round, stage.name):
        steps = recipe.steps_of(request.round)
        loss = retrain(model, stage, groups.data.train, groups.weights, recipe, steps)
    return ModelSums.of(request.trained, snapshot(model), loss, groups.share_of_weight)
