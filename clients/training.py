"""A client's part in start-up and in each round of training."""

import time

from clients.evaluation import score_round
from clients.local.learner import Learner
from clients.node.client import Client
from fl_debias.preflight import group_counts
from fl_debias.protocol.wire import Packet


def describe(client: Client, request: Packet) -> Packet:
    return Packet({"name": client.name, "description": client.shard.describe()})


def count(client: Client, request: Packet) -> Packet:
    return Packet(
        sections={"counts": {"train": group_counts(client.data.train, client.run.schema)}}
    )


def warm_up(client: Client, request: Packet) -> Packet:
    """DBE's plain first epoch. Only the feature mean leaves it; the weights are discarded."""
    loss, reports = Learner(client, request.sections["model"], {}).train("warm-up", 0, {})
    return Packet({"loss": loss}, {"reports": reports})


def train(client: Client, request: Packet) -> Packet:
    """Score the incoming model, then train it, so that a round takes one exchange."""
    round_, version = request.fields["round"], request.fields["version"]
    received = time.perf_counter()
    learner = Learner(client, request.sections["model"], client.store.load(version))
    started = time.perf_counter()
    counts = score_round(learner, round_ - 1) if request.fields["score"] else {}
    scored = time.perf_counter()
    loss, reports = learner.train("train", round_, request.sections["plugins"])
    trained = time.perf_counter()

    shared, private = learner.shared_and_private()
    if private:
        client.store.save(round_, private, based_on=version)
    fields = {
        "loss": loss,
        "saved": bool(private),
        "evaluation_seconds": scored - started,
        "training_seconds": trained - scored,
        # Weights into and out of the model, and private state from and to the disk.
        "serialisation_seconds": started - received + time.perf_counter() - trained,
    }
    return Packet(fields, {"model": shared, "reports": reports, "counts": counts})


def train_identifier(client: Client, request: Packet) -> Packet:
    learner = Learner(client, request.sections["model"], {}, plain=True)
    loss, _ = learner.train("identifier", request.fields["round"], {})
    return Packet({"loss": loss}, {"model": learner.shared_and_private()[0]})
