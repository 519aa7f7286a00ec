"""A run from start to end. Each phase skips what its checkpoints show to be done."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from bise_pruning.errors import BiseError
from fl_debias.base.errors import RunError, UserError
from fl_debias.config.model import Config
from fl_debias.config.pretrained import cuts_backbone
from fl_debias.debiasing.stages import GIVEN, GLOBAL, Stage, later_stages
from fl_debias.folders.run import RunFolder
from fl_debias.models.split import SplitModel
from fl_debias.report.features import feature_analysis
from fl_debias.report.summary import record_last_round, write_summary
from strategies.federation.secure import federate
from strategies.federation.transport import Transport
from strategies.phases import (
    backbone,
    choice,
    features,
    finetune,
    head,
    identifier,
    scoring,
    search,
    startup,
    suspects,
    thresholds,
    training,
)
from strategies.phases.private import table as private
from strategies.session import Made, Session

# Each makes a stage's model from the one that the stage starts with.
Phase = Callable[[Session, Stage, Made], Made]
PHASES: dict[str, Phase] = {
    "train": training.train,
    "search": search.prune,
    "random": search.prune_at_random,
    "magnitude": search.prune_by_magnitude,
    "finetune": finetune.finetune,
    "thresholds": thresholds.fit,
}


def run_experiment(
    transport: Transport, folder: RunFolder, on_progress: Callable[[], None] = lambda: None
) -> None:
    session = Session(federate(transport, folder), on_progress)
    config = session.config
    torch.set_num_threads(config.threads)
    folder.set_status("running")
    startup.meet(session)
    features.compute(session)
    (_evaluate if config.data.all_test else _make_every_stage)(session)

    from fl_debias.report.run import write_report  # matplotlib need not delay the first round

    write_report(folder, write_summary(folder, "running") | {"status": "completed"})
    folder.set_status("completed")


@contextlib.contextmanager
def recording_failure(folder: RunFolder) -> Iterator[None]:
    """Hold the folder while a run writes to it, and leave the cause there if it fails."""
    with folder.lock(patience=5):  # the launcher tries it, to see whether the server is alive
        try:
            yield
        except Exception as error:
            expected = isinstance(error, RunError | UserError)
            with contextlib.suppress(RunError):  # the disk may be what failed
                status = "refused" if isinstance(error, UserError) else "failed"
                folder.set_status(status, str(error) if expected else repr(error))
            raise


def _evaluate(session: Session) -> None:
    if given := session.folder.given():
        _score(session, GIVEN, Made(given.build(), given.plan))
    else:
        _score(
            session, GIVEN, training.take_as_it_is(session, GIVEN, Made(session.initial_model()))
        )


def _make_every_stage(session: Session) -> None:
    config, folder = session.config, session.folder
    if config.debiases and not config.finds_bias:
        identifier.settle_groups(session)
    made = _make(session, GLOBAL)
    if config.seeks_suspects:
        suspects.search(session, _first_model(session), made.model)
    _score(session, GLOBAL, made)
    record_last_round(folder, session.metrics)
    with _analysing(session):
        if later := later_stages(config.bise if session.debiases else None, config.thresholds):
            write_summary(folder, "running")
            for stage in later:
                _score(session, stage, _make(session, stage))
        choice.settle_choice(session)


def _first_model(session: Session) -> SplitModel:
    if session.config.model.unfreeze:
        return backbone.unfrozen(session)
    model = session.initial_model()
    return head.centred(session, model) if session.config.model.name == "linear" else model


def _phase(config: Config, stage: Stage) -> Phase:
    if stage.module:
        return stage.module.make
    if stage is GLOBAL and not config.rounds:
        return training.take_as_it_is
    if config.privacy.is_private and not _is_central(config, stage):
        return (PHASES | private.PHASES)[stage.phase]
    if config.fits_head and stage is GLOBAL:
        return head.train
    # Only steps can follow the errors of the worst group.
    if config.fits_head and stage.phase == "finetune" and config.goal != "worst-group":
        return head.refit
    if cuts_backbone(config) and stage.phase in backbone.CUTS:
        return backbone.cut
    return PHASES[stage.phase]


def _is_central(config: Config, stage: Stage) -> bool:
    return config.bise.where == "central" and stage.phase in ("search", "finetune")


def _make(session: Session, stage: Stage) -> Made:
    backbone.begin(session, stage)
    start = session.made[stage.start] if stage.start else Made(_first_model(session))
    holders = session.operator if _is_central(session.config, stage) else None
    try:
        return _phase(session.config, stage)(holders or session, stage, start)
    except BiseError as error:
        raise RunError(str(error)) from error


def _score(session: Session, stage: Stage, made: Made) -> None:
    scoring.score(session, stage, made)
    if not stage.is_baseline:
        session.made[stage.name] = made


@contextlib.contextmanager
def _analysing(session: Session) -> Iterator[None]:
    """Analyse the global model's features beside the later stages."""
    config, folder, model = session.config, session.folder, session.made[GLOBAL.name].model
    extractor = model.extractor.state_dict(prefix="extractor.")
    is_possible = not config.is_deployed and all(map(config.algorithm.build().shares, extractor))
    if not (config.analysis and is_possible and folder.result("analysis") is None):
        yield
        return
    with feature_analysis(config, session.federation.schema, model) as finish:
        yield
        session.show_progress("analysis", 0, 1)
        folder.write_result("analysis", finish())
        session.show_progress("analysis", 1, 1)
