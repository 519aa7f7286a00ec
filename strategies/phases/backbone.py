"""Work on a pretrained backbone itself: unfreeze it, or cut it and fit the head again.

For that the clients turn from its cached features to pixels or tokens. The agreed encoding says
which, so each stage has its own, and is stored with it.
"""

from collections.abc import Callable
from dataclasses import replace

from fl_debias.base.storage import Json
from fl_debias.config.pretrained import cuts_backbone
from fl_debias.data.backbones.backbone import Backbone
from fl_debias.debiasing.stages import GLOBAL, Stage
from fl_debias.models.opened import inside_backbone, opened
from fl_debias.models.saved import SavedModel
from fl_debias.models.split import SplitModel
from strategies.phases import features, head
from strategies.session import Made, Session

Phase = Callable[[Session, Stage, Made], Made]


def unfrozen(session: Session) -> SplitModel:
    """With the head fitted first: a random one's gradients would spoil the features."""
    _turn_to(session, Backbone.of(session.federation.schema.encoding).encoding())
    centred = Made(head.centred(session, session.initial_model()))
    return _opened(session, head.fitted(session, "head", centred, False, head.EXCHANGES).model)


def cutting(prune: Phase) -> Phase:
    """`prune`, applied to the backbone."""

    def cut(session: Session, stage: Stage, start: Made) -> Made:
        if not stage.is_baseline:  # or the search would keep what the biased head needs
            start = head.fitted(session, "balanced", start, True, head.EXCHANGES)
        pruned = prune(session, stage, Made(_opened(session, start.model)))
        whole = Backbone.of(session.federation.schema.encoding)
        _turn_to(session, whole.without(inside_backbone(pruned.plan)).encoding())
        features.compute(session)
        centred = Made(head.centred(session, session.initial_model(), f"centre-{stage.name}"))
        return replace(head.refit(session, stage, centred), found=pruned.found)

    return cut


def begin(session: Session, stage: Stage) -> None:
    """Go back to the features that the stage's starting model takes."""
    if cuts_backbone(session.config) and stage is not GLOBAL:
        start = SavedModel.read(session.folder.models / (stage.start or GLOBAL.name))
        _turn_to(session, start.schema.encoding)


def _opened(session: Session, fitted: SplitModel) -> SplitModel:
    _turn_to(session, opened(session.federation.schema).encoding)
    model = session.initial_model()
    model.load_state_dict(model.state_dict() | fitted.state_dict())
    return model


def _turn_to(session: Session, encoding: Json) -> None:
    federation = session.federation
    federation.agree(replace(federation.schema, encoding=encoding), federation.sizes)
