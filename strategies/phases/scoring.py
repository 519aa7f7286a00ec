"""Have every client score a finished model, and store the sums."""

import hashlib
import json
from dataclasses import asdict

import safetensors.torch
import torch
from torch import Tensor

from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors, snapshot
from fl_debias.debiasing.stages import GIVEN, GLOBAL, MOVED, Stage
from fl_debias.models.build import example_inputs
from fl_debias.models.opened import costs
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel
from fl_debias.protocol.scoring import CountTestScores, Figures, OwnFigures, Score
from fl_debias.scores import binary
from fl_debias.scores.counts import as_stored, ranked
from fl_debias.scores.results import Ranking, StageResult, Tally
from fl_debias.tasks.base import Task, mean
from strategies.phases.choice import weighed_groups
from strategies.phases.private.estimates import not_negative
from strategies.phases.thresholds import decide, rule_for
from strategies.session import Made, Session

_CLEAR = 2.5  # deviations of its noise, by which a group's size must stand out
_FOR_RANKING = 0.25  # of what the test rows pay for a stage, under an epsilon


def score(session: Session, stage: Stage, made: Made) -> None:
    _score(session, stage, made)
    config, is_compared = session.config, session.debiases or session.config.thresholds
    if stage is GLOBAL and is_compared and not config.privacy.is_private:
        decision = (session.folder.result(GLOBAL.name) or {}).get("decision", {})
        if decision.get("rule", "model") != rule_for(session, MOVED):
            _score(session, MOVED, made)


def _score(session: Session, stage: Stage, made: Made) -> None:
    """Clients that missed a stored stage are asked again, and their sums are added to it."""
    config, folder, schema = session.config, session.folder, session.federation.schema
    stored, unscored = folder.result(stage.name), folder.unscored(stage.name)
    result = StageResult.of(stored or {})
    asked = result.fit.get("instead_of", result.decision.get("rule"))
    is_as_asked = asked == rule_for(session, stage) and (
        result.decision.get("sensitivity") == config.decision.sensitivity
    )
    if stage is GLOBAL and result.decision and not is_as_asked:
        stored, result, unscored = None, StageResult(), list(session.federation.sizes)
    if stored and (stage.is_baseline or not unscored):
        return
    made.model.eval()
    if stage is GIVEN:
        result.decision = given.decision if (given := folder.given()) else {}
    elif not stored:
        result.decision, result.fit = decide(session, stage, made)
    first = result if stage in (GIVEN, GLOBAL) else StageResult.of(folder.result(GLOBAL.name) or {})
    request = _request(session, stage, made, result, first)
    has_shared = config.algorithm.kind.has_global_model
    if not stage.is_baseline:
        SavedModel(
            config.model, schema, request.model, made.plan, result.decision, has_shared
        ).save(folder.models / stage.name)

    heard, quorum = list[str](), 0 if stored else None
    for tally, like, is_apart in (
        (result.trained, first.trained, False),
        (result.apart, first.apart, True),
    ):
        own = [name for name in session.federation.sizes if (name in session.held_out) == is_apart]
        if not (asked := [name for name in unscored if name in own]):
            continue
        before, senders = tally.counts, _add(session, request, asked, quorum, tally, like)
        result.clients |= {name: {} for name in senders}
        heard += senders
        # A noised histogram is paid for once, and clients of an older one keep no scores.
        is_due = not stored or (result.decision and not config.privacy.is_private)
        is_due = is_due and tally.counts is not before  # or the latecomers joined no sum
        if is_due and schema.task.questions and "test" in tally.counts and not stage.is_baseline:
            scored = [name for name in own if name in result.clients]
            ranking = _ranking(session, request, result.fit, scored, quorum)
            # Clients that are away now may have been in the earlier one.
            if ranking["rows"] > (tally.ranking["rows"] if tally.ranking else 0):
                tally.ranking = ranking

    def note(client: str, own: Figures) -> None:
        result.clients[client] = {k: v for k, v in asdict(own).items() if has_shared or k != "test"}

    if not config.privacy.is_private:
        question = OwnFigures(stage.name, schema.group_shape[0])
        session.federation.gather(question, heard, f"Scoring '{stage.name}'", note, 0)
    network = SplitModel(made.model.extractor, made.model.head).eval()  # without decision offsets
    result.clients = {k: result.clients[k] for k in session.federation.sizes if k in result.clients}
    result.late, result.held_out = session.late, session.held_out
    size = costs(network, example_inputs(schema), schema)
    result.parameters, result.macs = size["parameters"], size["macs"]
    folder.write_result(stage.name, result.json())


def _request(
    session: Session, stage: Stage, made: Made, result: StageResult, first: StageResult
) -> Score:
    folder, is_later = session.folder, stage not in (GIVEN, GLOBAL, MOVED)
    earlier = [
        name for name in (*session.made, MOVED.name) if is_later and not folder.unscored(name)
    ]
    return Score(
        stage=stage.name,
        plan=made.plan,
        model=snapshot(made.model),
        decision=result.decision,
        own_rule=first.decision["rule"] if "instead_of" in first.fit else rule_for(session, GLOBAL),
        freedom=torch.zeros(0) if made.freedom is None else made.freedom,
        counts=session.counts,
        versions=session.versions,
        late=session.late,
        earlier=[] if session.config.privacy.is_private else earlier,
        weighs=weighed_groups(session) if is_later and not stage.is_baseline else None,
    )


def _add(
    session: Session, request: Score, asked: list[str], quorum: float | None, to: Tally, like: Tally
) -> list[str]:
    """`like` is the global stage's, which says what groups stand out of any noise."""
    schema, what = session.federation.schema, f"Scoring '{request.stage}'"
    share = 1 - _FOR_RANKING * bool(schema.task.questions)
    sums, variance, heard = session.release(request, "hits", what, asked, quorum, share)
    if not any(own.any() for own in sums.values()):  # a latecomer joins no secure sum
        return heard
    if not variance["test"]:
        found = as_stored(sums, session.config.algorithm.kind.has_global_model)
        to.counts = {k: own + found.get(k, 0) for k, own in to.counts.items()} or found
        return heard
    noise = to.noise**2 + variance["test"] * request.unit(schema, "test").square().sum()
    to.noised = {k: own * request.unit(schema, k) + to.noised.get(k, 0) for k, own in sums.items()}
    to.noised["noise"] = noise.sqrt()
    to.counts = _denoised(schema.task, to.noised, like.noised or to.noised)
    return heard


def _denoised(task: Task, noised: Tensors, first: Tensors) -> Tensors:
    """A group that the noise drowns is left out, of every stage alike."""
    counts = {}
    for scope in (name for name in noised if name in Score.whole):
        is_clear = first[scope].sum(0) > _CLEAR * 2**0.5 * first["noise"]
        if scope == "test" and not is_clear.any():
            is_clear = ~is_clear
        whole = torch.zeros(noised[scope].shape, dtype=torch.long)
        for own, part in zip(whole, noised[scope], strict=True):
            own[is_clear] = not_negative(part[is_clear]).round().long()
        counts[scope] = whole.cumsum(0)
        if task.is_yes_or_no:
            counts[f"predicted/{scope}"] = whole[0] + task.by_question(whole[1]).flip(1).flatten(
                0, 1
            )
        if task.bounds:
            counts[f"sums/{scope}"] = noised[f"sums/{scope}"] * is_clear
    return counts


def _ranking(
    session: Session, scored: Score, fit: Json, clients: list[str], quorum: float | None
) -> Ranking:
    """The fine histograms come close to single scores, so only what follows from them is kept."""
    schema, found = session.federation.schema, dict[str, Tensor]()
    model = safetensors.torch.save(scored.model) + json.dumps(scored.decision).encode()
    digest, what = hashlib.sha256(model).hexdigest()[:16], f"Scoring '{scored.stage}'"

    def count(edges: Tensor) -> Tensor:
        request = CountTestScores(stage=scored.stage, digest=digest, edges=edges)
        found.update(session.release(request, "hits", what, clients, quorum, _FOR_RANKING).sums)
        return found["rows"]

    questions, sizes = len(schema.task.questions), {k: len(v) for k, v in ranked(schema).items()}
    if session.config.privacy.is_private:
        counts = count(torch.linspace(-2.3, 2.3, 19).sinh())
        rows = round(float(counts.sum()) / questions**0.5)
        return {"rows": rows, "auc": [list(map(binary.auc, counts[0]))]}
    edges, counts = binary.resolve(count, binary.edges_for(questions * (1 + sum(sizes.values()))))
    by_value = (
        dict(zip(sizes, counts[1:].split(list(sizes.values())), strict=True)) if sizes else {}
    )
    return {
        "rows": int(counts[0].sum()) // questions,
        "auc": [list(map(binary.auc, own)) for own in counts],
        "chances": found["chances"].tolist(),
        "informed": {
            name: _informed_auc(edges, by_value[name], scored.decision, torch.tensor(fitted))
            for name, fitted in fit.get("informed", {}).items()
            if name in by_value
        },
    }


def _informed_auc(edges: Tensor, counts: Tensor, decision: Json, fitted: Tensor) -> float | None:
    """With each bias value's own calibration in place of the common one."""
    scale, shift = (torch.tensor(decision[key])[:, None] for key in ("scale", "shift"))
    scores = (binary.middles(edges) - shift) / scale * fitted[..., :1] + fitted[..., 1:]
    return mean(
        binary.auc_by(own.flatten(), rows.movedim(1, 0).flatten(1))
        for own, rows in zip(scores.unbind(1), counts.unbind(1), strict=True)
    )
