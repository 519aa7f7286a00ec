"""Federated training: FedAvg, with the server's side of each plug-in.

The state holds model/... and plugins/NAME/... . The notes map each client to the version of its
private state that the server has seen.
"""

from fl_debias.algorithms.registry import server_plugins
from fl_debias.base import seeds
from fl_debias.base.tensors import Tensors, prefixed, section, snapshot
from fl_debias.debiasing.stages import Stage
from fl_debias.folders.checkpoints import Checkpoint
from fl_debias.models.units import to_standard_units
from fl_debias.protocol.training import ClientUpdate, Train, WarmUp
from fl_debias.scores.counts import accuracy, group_accuracies
from strategies.plugins import ServerPlugins
from strategies.session import Made, Session


def train(session: Session, stage: Stage, start: Made) -> Made:
    config, federation, algorithm = (
        session.config,
        session.federation,
        session.config.algorithm.build(),
    )
    with seeds.seeded(config.seed, "server", "plug-ins"):
        plugins = ServerPlugins(session, server_plugins(algorithm, config.dbe, start.model))
        state = prefixed("model", snapshot(start.model)) | plugins.initial_state()
    if warming := {name: own for name, own in plugins.by_name.items() if own.warms_up}:
        state = _warm_up(session, ServerPlugins(session, warming), state)

    def advance(now: Checkpoint, what: str) -> dict[str, float]:
        chosen, versions = _sample(session, now.round), now.notes["versions"]
        weights = section("model", now.state)
        shared = {name: value for name, value in weights.items() if algorithm.shares(name)}
        has_newcomer = any(name not in versions for name in chosen)
        request = Train(
            round=now.round,
            shared=shared,
            unshared={k: v for k, v in weights.items() if has_newcomer and k not in shared},
            broadcast=plugins.broadcast(now.state),
            reports=plugins.report_shapes,
            rows=federation.rows(chosen).train,
            versions={name: versions[name] for name in chosen if name in versions},
            scores=now.round > 1 and (now.round - 1) % config.evaluate_every == 0,
            keeps_update=plugins.read_single_updates,
        )
        sums, heard = federation.total(request, chosen, what)
        mean = sums.model.mean(shared)
        now.state |= prefixed("model", plugins.next_weights(now, shared, mean))
        plugins.advance(now, "train", heard, ClientUpdate(mean, sums.reports.mean()), what)
        if sums.saved:
            versions |= dict.fromkeys(heard, now.round)
        if request.scores:
            scores = group_accuracies(sums.test) | {
                "personalized_accuracy": accuracy(sums.personal)
            }
            session.metrics.record("train", now.round - 1, scores)
        return {
            "loss": sums.model.mean_loss,
            "clients": len(heard),
            "training_seconds": sums.training_seconds,
            "evaluation_seconds": sums.evaluation_seconds,
            "serialisation_seconds": sums.serialisation_seconds,
        }

    done = session.run_rounds(
        "train", config.rounds, Checkpoint(0, state, {"versions": {}}), advance
    )
    session.versions = done.notes["versions"]
    start.model.load_state_dict(section("model", done.state))
    return start


def take_as_it_is(session: Session, stage: Stage, start: Made) -> Made:
    """With rounds=0. A user's model answers in the user's unit."""
    to_standard_units(start.model, session.federation.schema.task)
    return start


def _sample(session: Session, round_: int) -> list[str]:
    config, members = session.config, session.members
    order = seeds.generator(config.seed, round_, "sample").permutation(len(members))
    count = max(1, round(config.participation * len(members)))
    return [members[position] for position in sorted(order[:count])]


def _warm_up(session: Session, plugins: ServerPlugins, state: Tensors) -> Tensors:
    def advance(now: Checkpoint, what: str) -> dict[str, float]:
        request = WarmUp(
            model=section("model", now.state),
            plugins=list(plugins.by_name),
            broadcast=plugins.broadcast(now.state),
            reports=plugins.report_shapes,
            rows=session.federation.rows(session.members).train,
            keeps_update=plugins.read_single_updates,
        )
        sums, heard = session.federation.total(request, session.members, what)
        plugins.advance(now, "warm-up", heard, ClientUpdate({}, sums.mean()), what)
        return {}

    return session.run_rounds("warm-up", 1, Checkpoint(0, state), advance).state
