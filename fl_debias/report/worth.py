"""Whether a model beats a constant answer, and what one would score with no model at all."""

from statistics import NormalDist

import torch
from torch import Tensor

from bise_pruning.samples.weights import against_labels
from fl_debias.base.storage import Json
from fl_debias.report.figures import Scorer
from fl_debias.scores.binary import auc_by
from fl_debias.scores.counts import named_sums
from fl_debias.scores.results import StageResult
from fl_debias.tasks.base import Task, mean

SITE = "the site"
_SHOWN = NormalDist().inv_cdf(0.99)  # a useless model passes one time in a hundred


def is_usable(result: StageResult, scorer: Scorer) -> bool:
    """By its ranking of the test rows; or, where that is not known exactly, by its answers."""
    task, tally = scorer.schema.task, result.trained if result.trained.counts else result.apart
    counts, scope = tally.counts, "test" if "test" in tally.counts else "own"
    if scope not in counts:
        return False
    sums, repeats = named_sums(task, counts, scope), scorer.repeats(counts).overall
    rows = sums["rows"].reshape(len(sums["rows"]), -1).sum(1)
    if tally.ranking and not tally.noise:
        pairs = zip(tally.ranking["auc"][0], task.by_question(rows).tolist(), strict=True)
        sizes = [
            (area - 0.5) * (12 * no * yes / (no + yes + 1) / repeats) ** 0.5  # Mann and Whitney
            for area, (no, yes) in pairs
            if area is not None
        ]
        # Labels may all say the same. Classes are nearly independent, but for the last.
        apart = 1 if task.is_yes_or_no else max(1, len(sizes) / 2)
        return (mean(sizes) or 0) * apart**0.5 > _SHOWN
    lead, variance = task.lead(sums, tally.noise)
    return lead > _SHOWN * (repeats * variance) ** 0.5


def without_model(result: StageResult, scorer: Scorer, has_sites: bool) -> Json:
    """For each bias and the site: the AUC of its training rates, or the R² of its test means."""
    task, counts, found = scorer.schema.task, result.trained.counts, {}
    if "test" not in counts:
        return {}
    sums = named_sums(task, counts, "test")
    for at, name in enumerate(scorer.schema.biases):
        by_value = {key: against_labels(table, at) for key, table in sums.items()}
        if task.questions:
            found[name] = _auc(task, against_labels(scorer.training, at), by_value["rows"])
        elif explained := task.explained(by_value):
            found[name] = explained
    sites = [
        own
        for name, own in result.clients.items()
        if own.get("training") and name not in result.held_out
    ]
    if has_sites and len(sites) > 1 and task.questions:
        training = torch.tensor([own["training"] for own in sites]).T
        found[SITE] = _auc(
            task, training, torch.tensor([own["by_code"]["shared"][1] for own in sites]).T
        )
    return {name: own for name, own in found.items() if None not in own.values()}


def _auc(task: Task, training: Tensor, test: Tensor) -> Json:
    no, yes = task.by_question(training).double().unbind(1)
    usual = yes.sum(1, True) / (no + yes).sum(1, True).clamp(min=1)
    return {"auc": mean(map(auc_by, (yes + usual) / (no + yes + 1), task.by_question(test)))}
