"""Every reply of a whole run is opened: none holds PRBM, a sample or one sample's features."""

import json
import math

import pytest
import torch

from fl_debias import load_model
from fl_debias.base import storage
from fl_debias.preflight import survey
from fl_debias.protocol.wire import unpack
from tests.support.runs import QUICK, finish, prepare

FIELDS = {
    *("partition-id", "num-partitions", "name", "description"),
    *(
        "loss",
        "saved",
        "training_seconds",
        "evaluation_seconds",
        "serialisation_seconds",
        "hits",
        "total",
    ),
}


@pytest.fixture(scope="module", params=["fedavg", "fedgen"])
def watched(request, tmp_path_factory):
    extra = f"algorithm.name={request.param}", "dbe.consensus=every-round", "bise.select=best"
    folder = prepare(tmp_path_factory.mktemp("watched"), *QUICK, *extra)
    replies, private = [], {}

    def watch(message, reply):
        assert set(reply.content.config_records) == {"fields"}
        assert not reply.content.metric_records
        replies.append(unpack(reply.content))
        for path in folder.clients.glob("*/**/*.safetensors"):
            private.setdefault(path, storage.read_tensors(path)[0])
        return reply

    return finish(folder, watch), replies, [v for state in private.values() for v in state.values()]


def sent_rows(replies, width):
    """Everything that was sent, cut into rows of `width` wherever it divides evenly."""
    tensors = [
        t for reply in replies for section in reply.sections.values() for t in section.values()
    ]
    return torch.cat([t.float().reshape(-1, width) for t in tensors if t.numel() % width == 0])


def nearest(secrets, replies):
    """The smallest distance from a secret to anything sent, relative to the secret's length."""
    return (
        torch.cdist(secrets, sent_rows(replies, secrets.shape[1])).amin(1) / secrets.norm(dim=1)
    ).min()


def test_replies_hold_only_weights_aggregates_and_counts(watched):
    folder, replies, _ = watched
    model = load_model(folder.path, "global")
    largest = {f"model/{name}": tensor.numel() for name, tensor in model.state_dict().items()}
    features, units = (
        model.head.in_features,
        sum(total for _, total in folder.result("pruning")["kept"].values()),
    )
    largest |= {"reports/dbe/mean": features, "reports/fedgen/frequencies": 10}
    largest |= {
        "counts/train": 100,
        "counts/predicted": 100,
        "counts/test": 200,
        "counts/validation": 200,
        "counts/personal": 2,
        "counts/floor": 2,
    }
    largest |= {
        "masks/logits": units,
        "masks/probes.0.weight": 10 * features,
        "masks/probes.0.bias": 10,
    }
    largest |= {"masks/momentum": units, "masks/variance": units, "masks/steps": 1}
    assert len(replies) > 50
    for reply in replies:
        assert reply.fields.keys() <= FIELDS
        assert len(json.dumps(reply.fields)) < 400
        for section, tensors in reply.sections.items():
            for name, tensor in tensors.items():
                assert math.prod(tensor.shape) <= largest[f"{section}/{name}"]


def test_no_version_of_prbm_is_sent(watched):
    _, replies, private = watched
    assert len(private) == 3 * (3 + 3)  # for each client: three rounds, and three calibrated copies
    assert all(nearest(vector[None], replies) > 0.1 for vector in private)


def test_no_sample_and_no_samples_features_are_sent(watched):
    folder, replies, _ = watched
    found, model = survey(folder.config()), load_model(folder.path, "global")
    for shard in found.shards.values():
        train = shard.encode(found.schema).train
        assert nearest(train.fetch(torch.arange(len(train))).flatten(1), replies) > 0.1
        assert nearest(model.features(train), replies) > 0.01


def test_the_search_for_leaks_finds_a_planted_one(watched):
    _, replies, private = watched
    leaky = type(replies[0])(sections={"model": {"hidden": torch.stack([private[0], private[0]])}})
    assert nearest(private[0][None], [*replies, leaky]) < 0.01
