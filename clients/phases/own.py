"""The models that a client has of a stage, each with its calibration and its rule."""

from typing import NamedTuple

import torch
from torch import Tensor

from bise_pruning.graph.surgery import cut, remaining
from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.weights import count_groups
from clients.local.kernels.choose import scoring_forward
from clients.local.learner import Learner
from clients.node.client import Client
from clients.phases.correction import own_models
from clients.phases.groups import Groups
from clients.phases.thresholds import outputs_of
from fl_debias.algorithms.calibration import calibrate
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors, snapshot
from fl_debias.debiasing.stages import GIVEN, GLOBAL, STAGES, THRESHOLDED
from fl_debias.models.split import SplitModel
from fl_debias.models.thresholded import logits_from, restored
from fl_debias.protocol.scoring import Score
from fl_debias.scores.binary import count_scores, edges_for, everyone
from fl_debias.scores.risks import Risks, as_if_left_out, rates_of

_MOST_ROWS = 2000  # of a split, that an own model's decision is fitted to


class Held(NamedTuple):
    model: SplitModel
    offset: Tensor  # to its features: PRBM
    freedom: Tensor | None = None  # of a linear head, on this client's training rows


def shared_model(client: Client, request: Score) -> SplitModel:
    return restored(cut(client.run.skeleton, request.plan).placed(client.run.device), request.model)


def models(client: Client, request: Score, private: Tensors) -> dict[str, Held]:
    """The "shared" one, its "own", and perhaps one that it fitted "alone"."""
    config, run, stage = client.config, client.run, STAGES[request.stage]
    if stage is GLOBAL:
        learner = Learner(client, request.model, private)
        shared, offset = learner.model, learner.offset()
        personal = learner.algorithm.personal_model(shared, learner.plugins)
    else:
        shared = personal = shared_model(client, request)
        offset = torch.zeros(shared.head.in_features, device=run.device)
    found = {"shared": Held(shared, torch.zeros_like(offset))}
    # An offset of the client's own would move the lines that were drawn for each bias value.
    if stage in (GIVEN, THRESHOLDED) or stage.is_baseline:
        return found | {"own": found["shared"]}
    if is_debiased := stage is not GLOBAL:
        # PRBM follows the pruning: it loses the features that the head lost.
        offset = Learner(client, snapshot(run.skeleton), private).offset()
        offset = offset[remaining(len(offset), request.plan.get("head", {}).get("in", []))]

    refits = config.calibrates or client.name in request.late or (is_debiased and config.has_prbm)
    if not (refits and len(client.data.train)):
        return found | {"own": Held(personal, offset)}
    if config.model.name == "linear" and personal is shared:
        rows = (client.data.train.codes >= 0).sum() * (client.name not in request.late)
        part = request.freedom * rows / request.counts.sum()
        own = own_models(client, shared, request.counts if is_debiased else None, part)
        return found | {
            "own": Held(own.personal, own.offset, own.personal_freedom),
            "alone": Held(own.alone, found["shared"].offset, own.alone_freedom),
        }
    balance = None
    if is_debiased:  # unbalanced, the new offset would bring the shortcut back
        train = (groups := Groups(client, request.counts)).data.train
        balance = groups.weights.of_answers(train.codes, train.biases)
    return found | {
        "own": Held(personal, refitted(client, personal, offset, config.rounds, balance))
    }


def refitted(
    client: Client, model: SplitModel, offset: Tensor, round_: int, weights: Tensor | None = None
) -> Tensor:
    with client.seeded(round_, "calibration"):
        return calibrate(model, client.data.train, offset, client.config.calibration, weights)


@torch.no_grad()
def test_outputs(client: Client, held: dict[str, Held]) -> Tensors:
    test, features, outputs = client.data.test, dict[SplitModel, Tensor](), {}
    for name, (model, offset, _) in held.items():
        if model not in features:
            extract = scoring_forward(model.extractor, client.config.train, model.device)
            features[model] = model.features(test, extract)
        outputs[name] = logits_from(model, features[model] + offset, test.biases).cpu()
    return outputs


def decision(client: Client, request: Score, held: Held, shared: SplitModel) -> Json:
    """For a model of the client's own, from its own rows."""
    task, data, config = client.run.schema.task, client.data, client.config
    is_the_shared = held.model is shared and not held.offset.any()
    if is_the_shared and config.algorithm.kind.has_global_model:
        return request.decision
    if not (task.questions and len(data.train)):
        return request.decision
    edges = edges_for(len(task.questions), 512)

    def count(samples: Samples) -> Tensor:
        with client.seeded("decision"):
            samples = samples.subset(torch.randperm(len(samples))[:_MOST_ROWS])
        scores = task.scores(outputs_of(held.model, samples, held.offset))
        return count_scores(scores, task.truths(samples.labels), everyone(len(samples)), 1, edges)

    # Few rows cannot tell how sure to be. The shared model knows, if this one is a shift of it.
    scale = request.decision.get("scale") if held.model is shared else None
    train = count(data.train)
    if held.freedom is not None:
        train = as_if_left_out(edges, train, held.freedom * min(1, _MOST_ROWS / len(data.train)))
    risks = Risks.of(task, edges, train, count(data.validation), scale, held.freedom is not None)
    own = count_groups(data.train.codes, data.train.biases[:, :0], request.counts.shape[:1])
    rates = rates_of(task, own, rates_of(task, request.counts))
    is_balanced = _is_a_bias_value(client, request)  # its own rates would be the shortcut
    rule = request.decision.get("rule", "model") if is_balanced else request.own_rule
    return risks.decision(rule, config.decision.sensitivity, rates, is_balanced, is_searched=False)


def _is_a_bias_value(client: Client, request: Score) -> bool:
    """Whether all its rows share one value of a bias that this stage has removed."""
    if STAGES[request.stage].phase not in ("search", "finetune"):
        return False
    biases = Groups(client, request.counts).data.train.biases
    return bool((biases == biases[0]).all(0).any())
