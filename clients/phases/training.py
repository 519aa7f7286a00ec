"""A client's part in the warm-up and in each round of training."""

import time

from clients.local.kernels.choose import model_sums
from clients.local.learner import Learner
from clients.node.client import Client
from clients.phases.scoring import score_round
from fl_debias.base import storage
from fl_debias.protocol.envelopes import pack, unpack
from fl_debias.protocol.training import (
    ClientUpdate,
    OwnUpdate,
    ReportSums,
    Train,
    TrainSums,
    WarmUp,
)

_UPDATE = "update.safetensors"


def warm_up(client: Client, request: WarmUp) -> ReportSums:
    learner = Learner(client, request.model, {})
    _, reports = learner.plain_epoch("warm-up", 0, request.plugins, request.broadcast)
    if request.keeps_update:
        _keep(client, ClientUpdate({}, reports))
    return ReportSums.of(reports, request.reports, len(client.data.train) / request.rows)


def train(client: Client, request: Train) -> TrainSums:
    version, received = request.versions.get(client.name), time.perf_counter()
    learner = Learner(client, request.shared | request.unshared, client.store.load(version))
    started = time.perf_counter()
    scores = (
        score_round(learner, request.round - 1)
        if request.scores
        else request.layout(client.run.schema)
    )
    scored = time.perf_counter()
    loss, reports = learner.train(request.round, request.broadcast)
    trained = time.perf_counter()

    shared, private = learner.shared_and_private()
    if private:
        client.store.save(request.round, private, based_on=version)
    if request.keeps_update:
        _keep(client, ClientUpdate(shared, reports))
    share = len(client.data.train) / request.rows
    return TrainSums(
        model_sums(request.shared, shared, loss, share),
        ReportSums.of(reports, request.reports, share),
        scores.test,
        scores.personal,
        saved=int(bool(private)),
        training_seconds=trained - scored,
        evaluation_seconds=scored - started,
        # Weights into and out of the model, and private state from and to the disk.
        serialisation_seconds=started - received + time.perf_counter() - trained,
    )


def own_update(client: Client, question: OwnUpdate) -> ClientUpdate:
    return unpack(ClientUpdate, {}, storage.read_tensors(client.folder / _UPDATE)[0])


def _keep(client: Client, update: ClientUpdate) -> None:
    tensors = {name: tensor.detach().cpu().clone() for name, tensor in pack(update)[1].items()}
    storage.write_tensors(client.folder / _UPDATE, tensors)
