"""DBE in a training loop that is not ours."""

import copy

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.nn.functional import cross_entropy

from clients import dbe
from fl_debias.algorithms.base import Step
from fl_debias.algorithms.dbe import Dbe, DbeSettings
from fl_debias.base.errors import UserError
from fl_debias.models.split import split
from strategies.dbe import DBE
from tests.support.flower_apps import LocalGrid, small_app, small_data, small_model

INPUTS, LABELS = small_data(1)
OFFSET, CONSENSUS = torch.linspace(-1, 1, 6), torch.linspace(0.5, 0, 6)


def exchange(offset=OFFSET, consensus=CONSENSUS, **settings):
    """A message as the server sends it, and the context of a client that has `offset`."""
    context = LocalGrid(None, 1).contexts[10]
    if offset is not None:
        context.state["dbe-prbm"] = ArrayRecord({"prbm": offset})
    config = ConfigRecord({"dbe-settings": DBE(FedAvg(), **settings).settings.model_dump_json()})
    if consensus is not None:
        config["dbe-consensus"] = consensus.tolist()
    return Message(RecordDict({"config": config}), 10, "train"), context


def report(batches, final=None, **settings):
    dbe.attach(model := small_model(), *exchange(consensus=None, **settings))
    dbe.parameters(model)
    for inputs in batches:
        model(inputs)
        assert dbe.penalty(model) == 0
    dbe.finish(model, content := RecordDict(), final)
    return content["dbe"].get("mean")


@pytest.mark.parametrize(
    "settings", [{}, {"kappa": 3, "momentum": 0.3, "distance": "squared-norm"}]
)
def test_the_loss_and_its_gradients_are_the_built_in_dbes(settings):
    built_in, plugin = split(small_model(), INPUTS), Dbe(6, DbeSettings(**settings))
    plugin.load_state_dict({"prbm": OFFSET})
    plugin.begin(built_in, {"mean": CONSENSUS}, 0)
    dbe.attach(model := small_model(), *exchange(**settings))
    (offset,) = [p for p in dbe.parameters(model) if len(p) == 6]
    for inputs, labels in zip(INPUTS.chunk(2), LABELS.chunk(2), strict=True):
        features = built_in.extractor(inputs)
        expected = cross_entropy(built_in.head(features + plugin.offset()), labels)
        expected = expected + plugin.penalty(Step(built_in, inputs, labels, features))
        loss = cross_entropy(model(inputs), labels) + dbe.penalty(model)
        assert loss.item() == expected.item()
        torch.testing.assert_close(
            torch.autograd.grad(loss, [*model.parameters(), offset]),
            torch.autograd.grad(expected, [*built_in.parameters(), plugin.prbm]),
        )


def test_the_loss_on_a_toy_problem():
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    dbe.attach(model, *exchange(torch.tensor([1.0, -1]), torch.tensor([0.0, 1]), kappa=2))
    assert model(torch.tensor([[1.0, 2], [3, 6]])).tolist() == [[2, 1], [4, 5]]
    assert dbe.penalty(model) == 2 * (2**2 + 3**2) / 2 / 2


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.other, self.body = nn.Linear(6, 3), nn.Linear(6, 3), nn.Linear(4, 6)
        self.norm = nn.BatchNorm1d(6)

    def forward(self, x):
        features = self.norm(self.body(x))
        return {"logits": self.head(features), "other": self.other(features)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_only_the_logits_change_whatever_the_models_form(dtype):
    twin = copy.deepcopy(model := HeadFirst().to(dtype))
    dbe.attach(model, *exchange(momentum=0.5))
    output, expected = model(x=INPUTS.to(dtype)), twin(INPUTS.to(dtype))
    expected["logits"] = expected["logits"] + twin.head.weight @ OFFSET.to(dtype)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert len(list(model.parameters())) == len(list(twin.parameters()))
    assert dbe.penalty(model) > 0


def test_the_offset_stays_on_the_client_from_round_to_round():
    seen = []

    def mod(message, context, call_next):
        reply = call_next(message, context)
        seen.append(context.state["dbe-prbm"].to_torch_state_dict()["prbm"])
        return reply

    grid = LocalGrid(small_app([mod]), 2)
    DBE(FedAvg()).start(grid, ArrayRecord(small_model().state_dict()), 2)
    warm_up, first, second = seen[::2]
    model, (inputs, labels) = small_model(), small_data(0)
    model.load_state_dict(grid.sent[3][0].content["arrays"].to_torch_state_dict())
    loss = cross_entropy(model[2](model[:2](inputs) + first.requires_grad_()), labels)
    assert not warm_up.any()
    torch.testing.assert_close(second, first - 0.1 * torch.autograd.grad(loss, first)[0])
    content = grid.replies[3][0].content
    assert set(content) == {"arrays", "metrics", "dbe"}
    assert (list(content["arrays"]), dict(content["dbe"])) == (list(model.state_dict()), {})


def test_a_model_kept_for_many_clients_carries_nothing_over():
    model, plain = small_model(), small_model()(INPUTS)
    dbe.personalize(model, *exchange())
    torch.testing.assert_close(model(INPUTS), plain + model[2].weight @ OFFSET)
    dbe.personalize(model, *exchange(offset=None))
    assert torch.equal(model(INPUTS), plain)
    dbe.attach(model, *exchange())
    dbe.finish(model, RecordDict())
    assert torch.equal(model(INPUTS), plain)


def test_an_offset_that_diverged_is_not_kept():
    message, context = exchange(mean_regularization=False)
    dbe.attach(model := small_model(), message, context)
    (model(INPUTS).sum() * torch.nan).backward()
    torch.optim.SGD(dbe.parameters(model), 1).step()
    dbe.finish(model, RecordDict())
    assert torch.equal(context.state["dbe-prbm"].to_torch_state_dict()["prbm"], OFFSET)


def test_a_single_samples_features_are_never_reported():
    features = small_model()[:2](INPUTS)
    assert report(INPUTS.split(15)) == pytest.approx(features[:15].mean(0).tolist())
    assert report(INPUTS.split(1)) is None
    assert report([INPUTS[:1]], [(INPUTS[:1], LABELS[:1])], client_mean="exact") is None
    batches = zip(INPUTS.split(1), LABELS.split(1), strict=True)
    exact = report(INPUTS.split(1), batches, client_mean="exact")
    assert exact == pytest.approx(features.mean(0).tolist(), abs=1e-6)


@pytest.mark.parametrize("logits", [1, 2])
def test_the_fit_finds_the_clients_label_shares_and_leaves_training_alone(logits):
    model, (message, context) = nn.Linear(6, logits), exchange()
    inputs, labels = torch.ones(8, 6), torch.tensor([0.0, 0, 1, 1, 1, 1, 1, 1])
    with torch.no_grad():
        dbe.personalize(model, message, context, zip(inputs.chunk(2), labels.chunk(2), strict=True))
    output = model(inputs[:1])[0]
    share = output.sigmoid() if logits == 1 else output.softmax(0)
    assert share[-1].item() == pytest.approx(0.75, abs=0.01)
    assert torch.equal(context.state["dbe-prbm"].to_torch_state_dict()["prbm"], OFFSET)


def test_a_head_that_is_called_by_keyword_gets_the_offset():
    class ByKeyword(nn.Sequential):
        def forward(self, x):
            return self[0](input=x)

    model, inputs = ByKeyword(nn.Linear(6, 2)), torch.ones(3, 6)
    expected = model(inputs + OFFSET)
    dbe.personalize(model, *exchange())
    assert torch.equal(model(inputs), expected)


@pytest.mark.parametrize(
    "model", [nn.Linear(6, 2), nn.Sequential(nn.Linear(6, 2), nn.LogSoftmax(-1))]
)
@pytest.mark.parametrize("shape", [(3, 6), (3, 5, 6), (6,)])
def test_forward_and_copies_have_the_offset_too(model, shape):
    model, inputs = copy.deepcopy(model), torch.randn(shape)
    expected = model(inputs + OFFSET)
    dbe.personalize(model, *exchange())
    for call in (copy.deepcopy(model).forward, model.forward, model):
        assert torch.equal(call(inputs), expected)


def test_a_method_that_bypasses_forward_has_the_offset_or_is_refused():
    message, context = exchange(mean_regularization=False)
    dbe.attach(model := small_model(), message, context)
    dbe.parameters(model)
    model[:](INPUTS)
    with pytest.raises(UserError, match=r"in a call of model"):
        dbe.finish(model, RecordDict())
    expected = model.forward(INPUTS)
    dbe.finish(model, RecordDict())
    dbe.personalize(model := small_model(), message, context)
    assert torch.equal(model[:](INPUTS), expected)


def test_a_client_without_data_goes_along():
    assert report([]) is None
    dbe.personalize(model := small_model(), *exchange(offset=None), [])
    assert torch.equal(model(INPUTS), small_model()(INPUTS))


def test_a_server_that_is_not_wrapped_is_named():
    with pytest.raises(UserError, match=r"Wrap its strategy: strategies\.dbe\.DBE"):
        FedAvg().start(LocalGrid(small_app(), 2), ArrayRecord(small_model().state_dict()))


def test_each_missing_call_is_named():
    with pytest.raises(UserError, match=r"call dbe\.attach"):
        dbe.parameters(model := small_model())
    dbe.attach(model, *exchange(consensus=None, client_mean="exact"))
    with pytest.raises(UserError, match="after each call of model"):
        dbe.penalty(model)
    model(INPUTS)
    for missing, call in ("parameters", dbe.parameters), ("penalty", dbe.penalty):
        with pytest.raises(UserError, match=rf"dbe\.{missing}\(model\)"):
            dbe.finish(model, RecordDict())
        call(model)
    with pytest.raises(UserError, match=r"needs dbe\.finish\(model, content, batches\)"):
        dbe.finish(model, RecordDict())
    with pytest.raises(UserError, match=r"reply\.content"):
        dbe.finish(model, exchange()[0])


@pytest.mark.parametrize(
    ("model", "batch", "message"),
    [
        (nn.Tanh(), (INPUTS, LABELS), "must end in an nn.Linear"),
        (small_model().append(nn.Tanh()), (INPUTS, LABELS), "must end in an nn.Linear"),
        (nn.Linear(4, 3), (INPUTS, LABELS), "has 4 features, but DBE began with 6"),
        (small_model(), {"img": INPUTS, "label": LABELS}, r"must be \(inputs, labels\)"),
        (small_model(), (INPUTS, LABELS + 2), "one class from 0 to 2"),
        (small_model(), (INPUTS, LABELS / 4), "one class from 0 to 2"),
    ],
)
def test_a_wrong_model_or_batch_is_named(model, batch, message):
    with pytest.raises(UserError, match=message):
        dbe.personalize(model, *exchange(), [batch])
