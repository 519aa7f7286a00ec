"""What each algorithm does on the server, against exact numbers."""

import torch
from torch import nn

from fl_debias.algorithms.base import Update
from fl_debias.algorithms.fedadam import FedAdamSettings, ServerAdam
from fl_debias.algorithms.fedavgm import ServerMomentum
from fl_debias.algorithms.fedgen import FedGenSettings, GeneratorTraining
from fl_debias.base.tensors import prefixed, section
from fl_debias.models.split import SplitModel
from strategies.plugins import ServerPlugins
from tests.fl_debias.algorithms.toy import GLOBAL, HEAD, assert_equal, tensors


def test_fedavgm_adds_the_last_change_again_and_only_averages_buffers():
    model = SplitModel(nn.BatchNorm1d(1, affine=False), nn.Linear(1, 1, bias=False))
    server, state, weight = ServerMomentum(model, 0.5), {}, 1.0
    for change, expected in ((0.4, 1.4), (-0.3, 1.3), (0.0, 1.25)):
        before = tensors({HEAD: [[weight]], "extractor.running_var": [1.0]})
        after = server.next_weights(state, before, {k: w + change for k, w in before.items()})
        assert_equal(after, {HEAD: [[expected]], "extractor.running_var": [1 + change]})
        weight = expected
    assert ServerPlugins.broadcast(prefixed("plugins/momentum", state)) == {}


def test_fedadam_steps_as_its_paper_says_and_only_averages_buffers():
    model = SplitModel(nn.BatchNorm1d(1, affine=False), nn.Linear(1, 1, bias=False))
    settings = FedAdamSettings(server_lr=0.1, beta1=0.5, beta2=0.75, tau=0.2)
    server, state, weight, m, v = ServerAdam(model, settings), {}, 1.0, 0.0, 0.04
    for change in (0.4, -0.3):
        before = tensors({HEAD: [[weight]], "extractor.running_var": [1.0]})
        after = server.next_weights(state, before, {k: w + change for k, w in before.items()})
        m, v = 0.5 * m + 0.5 * change, 0.75 * v + 0.25 * change**2
        weight += 0.1 * m / (v**0.5 + 0.2)
        assert_equal(after, {HEAD: [[weight]], "extractor.running_var": [1 + change]})
    assert ServerPlugins.broadcast(prefixed("plugins/adam", state)) == {}


def test_fedgen_on_the_server_follows_the_mean_head():
    server, head = GeneratorTraining(nn.Linear(4, 2), FedGenSettings()), tensors(GLOBAL)[HEAD]
    mean = Update(4, {HEAD: head / 2}, {"frequencies": torch.tensor([0.75, 0.25])})
    state = server.next_state(server.initial_state(), mean)
    assert state["frequencies"].tolist() == [0.75, 0.25]
    server.generator.load_state_dict(section("generator", state))
    generated, labels = server.generator(torch.ones(2), 100, None)
    assert torch.equal((generated @ head.T).argmax(1), labels)
