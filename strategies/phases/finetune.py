"""Fine-tuning, and the baselines that retrain: local steps, averaged by each client's weight."""

import copy

from fl_debias.base.tensors import Tensors, snapshot
from fl_debias.debiasing.retraining import is_trained, recipe_of, retrain
from fl_debias.debiasing.stages import Stage
from fl_debias.folders.checkpoints import Checkpoint
from fl_debias.models.split import SplitModel
from fl_debias.protocol.finetune import Finetune
from strategies.operator import Operator
from strategies.session import Made, Session


def finetune(session: Session, stage: Stage, start: Made) -> Made:
    model = copy.deepcopy(start.model)
    if session.operator:
        model.load_state_dict(_centrally(session, session.operator, stage, start.model))
    else:
        model.load_state_dict(_on_the_clients(session, stage, start))
    return Made(model, start.plan)


def _on_the_clients(session: Session, stage: Stage, start: Made) -> Tensors:
    def advance(now: Checkpoint, what: str) -> dict[str, float]:
        trained = {name: value for name, value in now.state.items() if is_trained(stage, name)}
        fixed = {name: value for name, value in now.state.items() if name not in trained}
        request = Finetune(stage.name, now.round, start.plan, trained, fixed, session.counts)
        sums, _ = session.federation.total(request, session.debiasers, what)
        now.state |= sums.mean(trained)
        return {"loss": sums.mean_loss}

    rounds = recipe_of(stage, session.config.bise).federated_rounds
    return session.run_rounds(
        stage.name, rounds, Checkpoint(0, snapshot(start.model)), advance
    ).state


def _centrally(session: Session, operator: Operator, stage: Stage, start: SplitModel) -> Tensors:
    def work() -> Tensors:
        model, recipe = operator.copy_of(start), recipe_of(stage, session.config.bise)
        session.show_progress(stage.name, 0, 1)
        retrain(model, stage, operator.data.train, operator.weights, recipe, range(recipe.steps))
        session.show_progress(stage.name, 1, 1)
        return snapshot(model)

    return operator.once(stage.name, work)
