"""Every reply of a whole run is opened: none holds PRBM, a sample or one sample's features."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from clients import handlers
from fl_debias.algorithms.dbe import Dbe
from fl_debias.base import storage
from fl_debias.data.dataset import Schema
from fl_debias.protocol.envelopes import Reply, unpack
from fl_debias.protocol.requests import Question
from fl_debias.protocol.sums import decode
from fl_debias.protocol.wire import from_records
from tests.support.grid import order_of
from tests.support.runs import QUICK, finish, prepare

FEATURES, PIXELS = 64, 192


def watch(out, *settings):
    """What the server got, and each input, feature vector and private vector that clients had."""
    folder = prepare(out, *QUICK, "data.share=0.3", "dbe.consensus=every-round", *settings)
    seen = SimpleNamespace(sent=[], answers=[], features=[], inputs=[], private={})

    def note(layer, inputs, output):
        if isinstance(layer, nn.Linear) and output.shape[1:] == (FEATURES,):
            seen.features.append(output.detach().relu().float())
        if isinstance(layer, nn.Conv2d) and inputs[0][0].numel() == PIXELS:
            seen.inputs.append(inputs[0].detach().flatten(1).float())

    def intercept(message, reply):
        if not message.content:
            return reply
        assert set(reply.content) == {"arrays", "config"}
        order, opened = order_of(message), from_records(Reply, reply.content)
        asked = unpack(handlers.HANDLERS[order.kind][0], order.fields, order.tensors)
        if isinstance(asked, Question):
            assert opened.tensors == {}
            seen.answers.append((order.kind, opened.answers))
        else:
            assert (list(opened.tensors), opened.answers) == (["sums"], {})
            sums = decode(opened.tensors["sums"], asked.layout(Schema(**order.briefing.agreed)))
            seen.sent += [values.float() for values, _ in sums.parts().values()]
        for path in folder.clients.glob("*/**/*.safetensors"):
            if path.parent.name != "scored":
                seen.private.setdefault(path, storage.read_tensors(path)[0])
        return reply

    with nn.modules.module.register_module_forward_hook(note):
        finish(folder, intercept)
    return seen


@pytest.fixture(scope="module", params=["fedavg", "fedgen"])
def watched(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("watched")
    return watch(out, f"algorithm.name={request.param}", "bise.select=best")


def likeness(secrets, sent):
    """The largest cosine between a secret and anything sent, since replies are scaled.

    What was sent is cut into rows of the secrets' width wherever it divides evenly.
    """
    width = secrets.shape[1]
    rows = torch.cat([t.reshape(-1, width) for t in sent if t.numel() % width == 0])
    secrets, rows = (functional.normalize(t, dim=1, eps=1e-30) for t in (secrets, rows))
    return max(float((part @ rows.T).abs().max()) for part in secrets.split(2000))


def test_only_the_description_and_a_clients_own_figures_are_not_sums(watched):
    assert {kind for kind, _ in watched.answers} == {"Describe", "OwnFigures"}
    assert all(len(json.dumps(answers)) < 1200 for _, answers in watched.answers)
    assert len(watched.sent) > 300


def test_no_version_of_prbm_is_sent(watched):
    private = torch.stack([v for state in watched.private.values() for v in state.values()])
    assert len(private) == 3 * (3 + 3)  # for each client: three rounds, and three calibrated copies
    assert likeness(private, watched.sent) < 0.95


def test_no_sample_and_no_samples_features_are_sent(watched):
    assert likeness(torch.cat(watched.inputs).unique(dim=0), watched.sent) < 0.999
    assert likeness(torch.cat(watched.features), watched.sent) < 0.9999


def test_the_search_for_leaks_finds_one_that_is_planted_in_a_client(tmp_path, monkeypatch):
    def careless(self, model, samples):
        return {"mean": model.features(samples)[0]}

    monkeypatch.setattr(Dbe, "finish", careless)
    seen = watch(tmp_path)
    assert likeness(torch.cat(seen.features), seen.sent) > 0.9999
