"""Score the shared model and this client's own, as sums."""

import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bise_pruning.samples.indexed import Samples
from bise_pruning.samples.weights import count_groups
from clients.local.learner import Learner
from clients.node.client import Client
from clients.phases import crossfit, own
from clients.phases.thresholds import outputs_of
from fl_debias.base import storage
from fl_debias.base.errors import RunError
from fl_debias.base.tensors import Tensors, prefixed, section, snapshot
from fl_debias.data.dataset import Shard, Split
from fl_debias.debiasing.stages import MOVED, STAGES
from fl_debias.models.decision import Decision
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel
from fl_debias.protocol.envelopes import unpack
from fl_debias.protocol.scoring import (
    OWN,
    SPREAD_STEPS,
    Choose,
    CountTestScores,
    Figures,
    OwnFigures,
    Receipt,
    Score,
)
from fl_debias.protocol.sums import zeros
from fl_debias.scores import binary
from fl_debias.scores.counts import as_stored, attributes, audited, named_sums, ranked, tally
from fl_debias.scores.paired import count_disagreements
from fl_debias.scores.results import StageResult, Tally

_MOST_CODES = 64  # that a client's own figures list


class RoundScores(NamedTuple):
    test: Tensor
    personal: Tensor


def score_round(learner: Learner, round_: int) -> RoundScores:
    """A point of the learning curves, for the model that `round_` left. It has no rule yet."""
    client, offset, schema = learner.client, learner.offset(), learner.client.run.schema
    personal = learner.algorithm.personal_model(learner.model, learner.plugins)
    if client.config.calibrates:
        offset = own.refitted(client, personal, offset, round_)
    held, test = {"own": own.Held(personal, offset)}, client.data.test
    if client.config.algorithm.kind.has_global_model:
        held["shared"] = own.Held(learner.model, torch.zeros_like(offset))
    outputs, hits = own.test_outputs(client, held), zeros(2, *schema.group_shape)
    if "shared" in outputs:
        hits = tally(schema.task, outputs["shared"], test.labels, test.biases, hits.shape[1:])[""]
    return RoundScores(hits.cumsum(0), _hits(outputs["own"], test))


def score(client: Client, request: Score) -> Tensors:
    if not request.noise:
        return _sums(client, request, _answer_and_keep(client.whole, request))
    # A client's own model depends on all its training rows. None of that leaves, nor may an error.
    schema, model = client.run.schema, own.shared_model(client, request)
    test = outputs_of(model, client.whole.data.test)
    answers = _of_shared(client.whole, request, model, test)
    try:
        _answer_and_keep(client.whole, replace(request, noise=0))
    except RunError:  # of the disk
        raise
    except Exception:
        logging.getLogger("flwr.fl_debias").exception("This client's own model could not be made")
    _keep_answers(client, request.stage, answers)
    sums = _shared_sums(client, _in_sum(client, answers), is_bounded=True)
    return {part: sums[part] / request.unit(schema, part) for part in request.parts(schema)}


def count_scores(client: Client, request: CountTestScores) -> Tensors:
    schema, values, sets = client.run.schema, _attributes(client), 1
    scores = _kept_answers(client, request.stage)["scores/shared"]
    truths, places = schema.task.truths(client.data.test.labels), [binary.everyone(len(scores))]
    for name, names in () if request.noise else ranked(schema).items():
        places.append((values[name] + sets).where(values[name] >= 0, -1))
        sets += len(names)
    rows = binary.count_scores(scores, truths, torch.cat(places, 1), sets, request.edges)
    if request.noise:
        return {"rows": rows / truths.shape[1] ** 0.5}
    return {"rows": rows, "chances": binary.sum_chances(scores, truths, torch.cat(places, 1), sets)}


def own_figures(client: Client, question: OwnFigures) -> Figures:
    return unpack(Figures, storage.read_json(_file(client, question.stage, "json")), {})


def choose(client: Client, request: Choose) -> Receipt:
    client.use_by_default(STAGES[request.stage].name)
    return Receipt()


def _answer_and_keep(client: Client, request: Score) -> Tensors:
    """Each model's outputs under its rule, and its calibrated scores, on the test rows."""
    config, schema, stage = client.config, client.run.schema, STAGES[request.stage]
    private, biases = client.store.load(request.versions.get(client.name)), client.data.test.biases
    held, has_shared = own.models(client, request, private), config.algorithm.kind.has_global_model
    shared = held["shared"] if has_shared else held.pop("shared")
    outputs, decisions = own.test_outputs(client, held), {}
    answers = _of_shared(client, request, shared.model, outputs["shared"]) if has_shared else {}
    for name in filter(held.__contains__, OWN):
        decisions[name] = own.decision(client, request, held[name], shared.model)
        answers |= _decided(Decision(schema, decisions[name]), name, outputs[name], biases)

    counts = as_stored(_sums(client, request, answers), has_shared)
    figures = asdict(_figures(client, counts, answers))
    storage.write_json(_file(client, stage.name, "json"), figures, durable=False)
    if has_shared:
        _keep_answers(client, stage.name, answers)
    if not stage.is_baseline:
        personal, offset, _ = held["own"]
        weights = section("model", private) if personal is shared.model else snapshot(personal)
        saved = SavedModel(
            config.model, schema, request.model, request.plan, request.decision, has_shared
        )
        result = StageResult(
            Tally(counts), clients={client.name: figures}, decision=decisions["own"]
        )
        kept = {"offset": offset.cpu()} | prefixed("model", weights)
        client.keep(stage.name, saved, kept, result.json())
    return answers


def _of_shared(client: Client, request: Score, shared: SplitModel, test: Tensor) -> Tensors:
    decision, rows = Decision(client.run.schema, request.decision), client.data.validation
    validation = {"validation": decision.decided(outputs_of(shared, rows), rows.biases)}
    return validation | _decided(decision, "shared", test, client.data.test.biases)


def _decided(decision: Decision, model: str, outputs: Tensor, biases: Tensor) -> Tensors:
    scores = decision.task.scores(decision.calibrated(outputs, biases))
    return {model: decision.decided(outputs, biases), f"scores/{model}": scores}


def _sums(client: Client, request: Score, answers: Tensors) -> Tensors:
    schema, test, answers = client.run.schema, client.data.test, _in_sum(client, answers)
    task, codes, layout = schema.task, schema.group_shape[:1], request.parts(schema)
    sums = _shared_sums(client, answers) if "shared" in answers else {}
    for name in filter(answers.__contains__, OWN):
        sums |= _scoped(name, tally(task, answers[name], test.labels, test.biases[:, :0], codes))
        scores, truths = answers[f"scores/{name}"], task.truths(test.labels)
        chances = binary.sum_chances(scores, truths, binary.everyone(len(test)), 1)
        sums[f"chances/{name}"] = chances[0]
    personal, usual = _hits(answers["own"], test), task.offsets(_training_rows(client) + 0.5)
    steps = round(SPREAD_STEPS * int(personal[0]) / max(len(test), 1))
    by_code = [
        sums.get(k, layout[k]).reshape(2, *codes, -1).sum(2).cumsum(0) for k in ("own", "test")
    ]
    sums |= {
        "personal": personal,
        "late": personal * (client.name in request.late),
        "floor": _hits(usual.expand(len(test), -1), test),
        "spread": torch.tensor([len(test) > 0, steps, steps**2]),
        "repeats": _repeats(client.shard),
        "missed": torch.tensor([list(map(binary.is_missed, *t.tolist())) for t in by_code]).long(),
    }
    if "shared" in answers:
        if "confusion" in layout:
            sums["confusion"] = count_groups(test.codes, task.guesses(answers["shared"]), codes * 2)
        for stage in request.earlier:
            sums |= _against(client, request, stage, answers)
    return {name: sums.get(name, nothing) for name, nothing in layout.items()}


def _shared_sums(client: Client, answers: Tensors, is_bounded: bool = False) -> Tensors:
    schema, test, validation = client.run.schema, client.data.test, client.data.validation
    count, groups = partial(tally, schema.task, is_bounded=is_bounded), schema.group_shape
    sums = _scoped("test", count(answers["shared"], test.labels, test.biases, groups))
    found = count(answers["validation"], validation.labels, validation.biases, groups)
    sums |= _scoped("validation", found)
    values, tables = _attributes(client), []
    for names, shape in audited(schema).items():
        columns = torch.cat([values[name] for name in names], 1)
        found = count(answers["shared"], test.labels, columns, [groups[0], *shape])
        tables.append({prefix: table.flatten(-len(shape)) for prefix, table in found.items()})
    for prefix in tables[0] if tables else ():
        sums[f"{prefix}audited"] = torch.cat([table[prefix] for table in tables], -1)
    return sums


def _scoped(scope: str, sums: Tensors) -> Tensors:
    return {f"{prefix}{scope}": table for prefix, table in sums.items()}


def _against(client: Client, request: Score, stage: str, answers: Tensors) -> Tensors:
    if not _file(client, stage, "safetensors").exists():
        return {}
    earlier, schema = _kept_answers(client, stage), client.run.schema
    tests = earlier["shared"], answers["shared"], client.data.test, schema.group_shape
    sums = {f"disagreements/{stage}": count_disagreements(schema.task, *tests)}
    if request.weighs is not None and len(client.data.validation):
        both = earlier["validation"], answers["validation"], request.weighs
        sums[f"evidence/{stage}"] = crossfit.evidence(client, request.counts, "validation", *both)
    return sums


def _figures(client: Client, counts: Tensors, answers: Tensors) -> Figures:
    task, models, by_code = client.run.schema.task, {}, {}
    training, truths = _training_rows(client), task.truths(client.data.test.labels)
    for name in ("shared", *OWN):
        if name not in answers or (scope := "test" if name == "shared" else name) not in counts:
            continue
        sums = named_sums(task, counts, scope)
        sums = {key: table.reshape(len(table), -1).sum(1) for key, table in sums.items()}
        figures = binary.exact_figures(answers[f"scores/{name}"], truths) | task.figures(sums)
        same = () if task.is_yes_or_no else ("predicted_rate", "observed_rate")  # for every model
        models[name] = {k: figures[k] for k in task.measures if k in figures and k not in same}
        by_code[name] = sums["hits"].tolist(), sums["rows"].tolist()
    hits, rows = by_code.get("shared", ([], []))
    listed = (by_code, training.tolist()) if len(training) <= _MOST_CODES else ({}, [])
    personal = int(counts["personal"][0]), int(counts["personal"][1])
    return Figures(personal, (sum(hits), sum(rows)), models, *listed)


def _attributes(client: Client) -> Tensors:
    """Of the test rows, each as [rows, 1]."""
    schema, data = client.run.schema, client.data
    columns = dict(zip(schema.audits, data.audits[Split.TEST].T, strict=True))
    columns |= dict(zip(schema.biases, data.test.biases.T, strict=True))
    return {name: columns[name][:, None] for name in attributes(schema)}


def _training_rows(client: Client) -> Tensor:
    train = client.data.train
    return count_groups(train.codes, train.biases[:, :0], client.run.schema.group_shape[:1])


def _hits(outputs: Tensor, samples: Samples) -> Tensor:
    """A row with several answers is partly right."""
    known = (samples.codes >= 0).sum(1).clamp(min=1)
    hits = samples.target.hits(outputs, samples.labels).sum(1) / known
    return torch.tensor([round(float(hits.double().sum())), len(samples)])


def _repeats(shard: Shard) -> Tensor:
    groups = shard.test if shard.dataset.groups is None else shard.dataset.groups[shard.test]
    return torch.from_numpy(groups).unique(return_counts=True)[1].square().sum()


def _keep_answers(client: Client, stage: str, answers: Tensors) -> None:
    """They stay on the client: to be ranked, and for later stages to be compared with."""
    if STAGES[stage] is MOVED or not STAGES[stage].is_baseline:
        kept = {k: answers[k].clone() for k in ("shared", "scores/shared", "validation")}
        storage.write_tensors(_file(client, stage, "safetensors"), kept, may_wait=True)


def _kept_answers(client: Client, stage: str) -> Tensors:
    return _in_sum(client, storage.read_tensors(_file(client, stage, "safetensors"))[0])


def _in_sum(client: Client, answers: Tensors) -> Tensors:
    """Of the rows that the client puts into this sum."""
    test, validation = client.among_whole("test"), client.among_whole("validation")
    return {k: rows[validation if k == "validation" else test] for k, rows in answers.items()}


def _file(client: Client, stage: str, suffix: str) -> Path:
    return client.folder / "scored" / f"{STAGES[stage].name}.{suffix}"
