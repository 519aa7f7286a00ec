"""A run from start to end. Each step skips what its checkpoints show to be done."""

import copy

import torch
from flwr.serverapp import Grid

from bise_pruning.analysis import find_structure
from bise_pruning.baselines import magnitude_mask, random_mask
from bise_pruning.errors import BiseError
from bise_pruning.structure import Plan
from bise_pruning.surgery import remove
from fl_debias.base import seeds
from fl_debias.base.errors import RunError
from fl_debias.base.tensors import section
from fl_debias.folders.run import RunFolder
from fl_debias.models.build import example_inputs
from fl_debias.models.split import SplitModel
from fl_debias.report.features import analyse_features
from fl_debias.report.run import write_report
from fl_debias.report.summary import record_last_round, write_summary
from strategies.debiasers import CentralDebiaser, Debiaser, FederatedDebiaser, count_clients_groups
from strategies.federation import Federation
from strategies.groups import Groups
from strategies.session import Session
from strategies.stages import Evaluator
from strategies.training import Training


def run_experiment(
    grid: Grid, nodes: dict[str, int] | None, folder: RunFolder, workers: int = 0
) -> None:
    """Real sites need no `nodes`: they are found by name, whenever they connect."""
    torch.set_num_threads(folder.config().threads)
    folder.set_status("running")
    session = Session(Federation(grid, nodes or {}, folder, workers))
    config, model = session.config, session.initial_model()

    training = Training(session, model)
    model.load_state_dict(section("model", training.run()))
    evaluator = Evaluator(session, training.notes["versions"])
    evaluator.evaluate("global", model, {})
    record_last_round(folder, session.metrics)

    if config.debiases:
        write_summary(folder, "running")
        try:
            _debias(session, model, evaluator)
        except BiseError as error:
            raise RunError(str(error)) from error
    shares_features = all(
        map(training.algorithm.shares, model.extractor.state_dict(prefix="extractor."))
    )
    is_simulated = not config.is_deployed
    if config.analysis and is_simulated and shares_features and folder.result("analysis") is None:
        session.show_progress("analysis", 0, 1)
        folder.write_result("analysis", analyse_features(config, session.schema, model))
        session.show_progress("analysis", 1, 1)
    write_report(folder, write_summary(folder, "running") | {"status": "completed"})
    folder.set_status("completed")


def _debias(session: Session, model: SplitModel, evaluator: Evaluator) -> None:
    settings, example = session.config.bise, example_inputs(session.schema)
    counts, identifier = count_clients_groups(session)
    groups = Groups(counts, settings.weighting)
    evaluator.groups = groups
    debiaser: Debiaser = FederatedDebiaser(session, groups)
    if settings.where == "central":
        debiaser = CentralDebiaser(session, identifier)

    def evaluate_pruned(name: str, mask: torch.Tensor) -> SplitModel:
        pruned = remove(model, structure, mask, example)
        evaluator.evaluate(name, pruned, structure.plan(mask))
        return pruned

    def evaluate_retrained(name: str, start: SplitModel, plan: Plan) -> None:
        if not evaluator.is_done(name):
            retrained = copy.deepcopy(start)
            retrained.load_state_dict(debiaser.retrain(name, start, plan))
            evaluator.evaluate(name, retrained, plan)

    structure = find_structure(model, example, "head")
    mask = debiaser.search(model, structure)
    pruning = {"kept": structure.kept(mask), "left_whole": structure.left_whole}
    session.folder.write_result("pruning", pruning)
    pruned = evaluate_pruned("pruned", mask)
    if settings.finetune.enabled:
        evaluate_retrained("finetuned", pruned, structure.plan(mask))

    for baseline in settings.baselines:
        if baseline == "random":
            with seeds.seeded(session.config.seed, "server", baseline):
                chance = random_mask(structure, mask)
            evaluate_pruned(baseline, chance)
        elif baseline == "magnitude":
            evaluate_pruned(baseline, magnitude_mask(structure, mask, model))
        else:
            evaluate_retrained(
                baseline, session.initial_model() if baseline == "reweighted" else model, {}
            )
