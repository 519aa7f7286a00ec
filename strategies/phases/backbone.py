"""Work on a pretrained backbone itself: unfreeze it, or cut it and fit the head again.

For that the clients turn from its cached features to pixels or tokens. The agreed encoding says
which, so each stage has its own, and is stored with it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate

from bise_pruning.graph.mending import mends, moments_size
from bise_pruning.graph.structure import Plan
from fl_debias.base.storage import Json
from fl_debias.base.tensors import Tensors, snapshot
from fl_debias.config.pretrained import cuts_backbone
from fl_debias.data.backbones.backbone import Backbone
from fl_debias.debiasing.stages import GLOBAL, Stage
from fl_debias.folders.checkpoints import Checkpoint
from fl_debias.models.opened import inside_backbone, opened
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel
from fl_debias.protocol.search import LayerMoments
from strategies.phases import features, head, search
from strategies.session import Made, Session

CUTS: dict[str, Callable[[Session, Stage, Made], Made]] = {
    "search": partial(search.prune, source=search.BySaliency),
    "random": search.prune_at_random,
    "magnitude": search.prune_by_magnitude,
}
_MOST_MOMENTS = 1 << 24  # in a reply


def unfrozen(session: Session) -> SplitModel:
    """With the head fitted first: a random one's gradients would spoil the features."""
    _turn_to(session, Backbone.of(session.federation.schema.encoding).encoding())
    centred = Made(head.centred(session, session.initial_model()))
    return _opened(session, head.fitted(session, "head", centred, False, head.EXCHANGES).model)


def cut(session: Session, stage: Stage, start: Made) -> Made:
    if not stage.is_baseline:  # or the search would keep what the biased head needs
        start = head.fitted(session, "balanced", start, True, head.EXCHANGES)
    model = _opened(session, start.model)
    pruned = CUTS[stage.phase](session, stage, Made(model))
    changes = inside_backbone(_mends(session, stage, model, pruned.plan))
    whole = Backbone.of(session.federation.schema.encoding)
    _turn_to(session, whole.without(inside_backbone(pruned.plan), changes).encoding())
    features.compute(session)
    centred = Made(head.centred(session, session.initial_model(), f"centre-{stage.name}"))
    return replace(head.refit(session, stage, centred), found=pruned.found)


def begin(session: Session, stage: Stage) -> None:
    """Go back to the features that the stage's starting model takes."""
    if cuts_backbone(session.config) and stage is not GLOBAL:
        start = SavedModel.read(session.folder.models / (stage.start or GLOBAL.name))
        _turn_to(session, start.schema.encoding)


def _mends(session: Session, stage: Stage, model: SplitModel, plan: Plan) -> Tensors:
    """A few layers in each round, so that no reply is huge."""
    inputs = {k: model.get_parameter(f"{k}.weight").shape[1] for k in plan if "in" in plan[k]}
    parts: dict[int, dict[str, int]] = {}
    for name, end in zip(inputs, accumulate(map(moments_size, inputs.values())), strict=True):
        parts.setdefault(end // _MOST_MOMENTS, {})[name] = inputs[name]

    def advance(now: Checkpoint, what: str) -> dict[str, float]:
        request = LayerMoments(snapshot(model), session.counts, [*parts.values()][now.round - 1])
        sums, _ = session.federation.total(request, session.debiasers, what)
        for name, moments in sums.layers.items():
            for key, change in mends(model.get_submodule(name), plan[name], moments).items():
                now.state[f"{name}.{key}"] = change.half().contiguous()
        return {}

    return session.run_rounds(f"mend-{stage.name}", len(parts), Checkpoint(0, {}), advance).state


def _opened(session: Session, fitted: SplitModel) -> SplitModel:
    _turn_to(session, opened(session.federation.schema).encoding)
    model = session.initial_model()
    model.load_state_dict(model.state_dict() | fitted.state_dict())
    return model


def _turn_to(session: Session, encoding: Json) -> None:
    federation = session.federation
    federation.agree(replace(federation.schema, encoding=encoding), federation.sizes)
