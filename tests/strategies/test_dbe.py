"""DBE around Flower's own strategies."""

import math

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as stock
from flwr.serverapp.strategy import FedAvg

from fl_debias.base.errors import UserError
from strategies.dbe import DBE
from tests.support.flower_apps import LocalGrid, small_app, small_data, small_model


def run(strategy, grid, rounds=2, **options):
    return strategy.start(grid, ArrayRecord(small_model().state_dict()), rounds, **options)


def mean_of(*clients, model=None):
    inputs = torch.cat([small_data(client)[0] for client in clients])
    return pytest.approx((model or small_model())[:2](inputs).mean(0).tolist(), abs=1e-6)


def offsets(grid):
    states = {node: context.state for node, context in grid.contexts.items()}
    return {node: s["dbe-prbm"]["prbm"].numpy() for node, s in states.items() if "dbe-prbm" in s}


def fixed(strategy, **options):
    return stock.DifferentialPrivacyServerSideFixedClipping(strategy, 0.01, 1, 3, **options)


class OwnLoop(FedAvg):
    def start(self, *args, **kwargs):
        self.result = super().start(*args, **kwargs)
        return self.result


STRATEGIES = {
    "FedAvg": lambda: (DBE(FedAvg()), []),
    "FedAdam": lambda: (DBE(stock.FedAdam()), []),
    "FedProx": lambda: (DBE(stock.FedProx(proximal_mu=0.1)), []),
    "FedMedian": lambda: (DBE(stock.FedMedian()), []),
    "QFedAvg": lambda: (DBE(stock.QFedAvg(0.1)), []),
    "its own start": lambda: (DBE(OwnLoop()), []),
}
PRIVATE = {
    "around privacy": lambda: (DBE(fixed(FedAvg())), []),
    "inside privacy": lambda: (fixed(DBE(FedAvg())), []),
    "clients clip": lambda: (
        DBE(stock.DifferentialPrivacyClientSideFixedClipping(FedAvg(), 0.01, 1, 3)),
        [fixedclipping_mod],
    ),
    "clients clip adaptively": lambda: (
        DBE(stock.DifferentialPrivacyClientSideAdaptiveClipping(FedAvg(), 0.01, 3)),
        [adaptiveclipping_mod],
    ),
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_any_strategy_trains_with_the_consensus(name):
    strategy, mods = STRATEGIES[name]()
    grid = LocalGrid(small_app(mods), 3)
    result = run(strategy, grid)
    assert list(result.arrays) == list(small_model().state_dict())
    assert list(result.train_metrics_clientapp) == list(result.evaluate_metrics_clientapp) == [1, 2]
    warm_up, *later = grid.sent
    assert len(later) == 4
    assert "dbe-consensus" not in warm_up[0].content["config"]
    for messages in later:
        assert messages[0].content["config"]["dbe-consensus"] == mean_of(0, 1, 2)
    assert [offset.any() for offset in offsets(grid).values()] == [True] * 3


def test_the_strategy_sees_nothing_of_dbe_nor_the_warm_up():
    class Watched(FedAvg):
        calls = []

        def configure_train(self, server_round, *rest):
            self.calls.append(server_round)
            return super().configure_train(server_round, *rest)

        def aggregate_train(self, server_round, replies):
            self.calls.append({name for reply in replies for name in reply.content})
            return super().aggregate_train(server_round, replies)

    grid, config = LocalGrid(small_app(), 2), ConfigRecord({"lr": 1})
    run(DBE(Watched()), grid, train_config=config, timeout=7)
    assert Watched.calls == [1, {"arrays", "metrics"}, 2, {"arrays", "metrics"}]
    assert set(config) == {"lr", "server-round"}
    assert set(grid.timeouts) == {7}
    first = grid.sent[1][0].content["arrays"].to_torch_state_dict()
    torch.testing.assert_close(dict(first), dict(small_model().state_dict()), rtol=0, atol=0)


def test_a_strategys_own_start_runs():
    inner = OwnLoop()
    assert run(DBE(inner), LocalGrid(small_app(), 2)) is inner.result


def test_the_means_are_weighted_as_the_weights_are():
    strategy = DBE(FedAvg(weighted_by_key="one"))
    run(strategy, LocalGrid(small_app(), 3), 1)
    means = torch.stack([small_model()[:2](small_data(c)[0]).mean(0) for c in range(3)])
    assert strategy.consensus == pytest.approx(means.mean(0).tolist(), abs=1e-6)


def test_the_consensus_can_be_renewed_and_a_second_start_begins_afresh():
    strategy, grid = DBE(FedAvg(), consensus="every-round"), LocalGrid(small_app(), 2)
    run(strategy, grid)
    model = small_model()
    model.load_state_dict(grid.sent[3][0].content["arrays"].to_torch_state_dict())
    assert strategy.consensus == mean_of(0, 1, model=model) != mean_of(0, 1)
    run(strategy, grid := LocalGrid(small_app(), 3), 1)
    assert grid.sent[1][0].content["config"]["dbe-consensus"] == mean_of(0, 1, 2)


def test_only_sampled_clients_warm_up_and_a_late_one_catches_up():
    inner, grid = FedAvg(fraction_train=0.5), LocalGrid(small_app(), 4)

    def join(round_, _):
        if round_ == 1:
            grid.join()
            inner.fraction_train = 1.0

    run(strategy := DBE(inner), grid, evaluate_fn=join)
    warm_up, first = ([m.metadata.dst_node_id - 10 for m in sent] for sent in grid.sent[:2])
    assert len(warm_up) == 2
    assert warm_up == first
    assert strategy.consensus == mean_of(*first)
    assert offsets(grid)[14].any()


def fail(reply):
    raise ConnectionError("the line is down")


def reporting(mean):
    def spoil(reply):
        reply.content["dbe"]["mean"] = mean
        return reply

    return spoil


MALFORMED = [math.nan] * 6, [1.0], [], "mean", ["a"] * 6


@pytest.mark.parametrize("fault", [fail, lambda reply: None, *map(reporting, MALFORMED)])
def test_a_faulty_client_is_left_out_of_the_consensus(fault):
    def mod(message, context, call_next):
        reply = call_next(message, context)
        return fault(reply) if context.node_id == 10 else reply

    result = run(strategy := DBE(FedAvg()), LocalGrid(small_app([mod]), 3))
    assert strategy.consensus == mean_of(1, 2)
    assert list(result.train_metrics_clientapp) == [1, 2]


def test_after_a_failed_warm_up_the_first_round_gives_the_consensus(caplog):
    def mod(message, context, call_next):
        return call_next(message, context) if grid.sent else fail(None)

    run(strategy := DBE(FedAvg()), grid := LocalGrid(small_app([mod]), 2))
    assert "failed in the warm-up: the line is down" in caplog.text
    assert strategy.consensus == mean_of(0, 1)
    assert offsets(grid)[10].any()


@pytest.mark.parametrize("name", [*PRIVATE, "local noise"])
def test_under_differential_privacy_no_mean_leaves_and_the_offsets_train(name):
    strategy, mods = PRIVATE.get(name, lambda: (DBE(FedAvg()), [LocalDpMod(1, 0.01, 9, 0.1)]))()
    run(strategy, grid := LocalGrid(small_app(mods), 3))
    assert not any(reply.content.get("dbe") for replies in grid.replies for reply in replies)
    assert len(grid.sent) == 4 + (name not in PRIVATE)
    assert [offset.any() for offset in offsets(grid).values()] == [True] * 3


def test_when_it_is_off_clients_keep_and_send_nothing():
    run(DBE(FedAvg(), enabled=False), grid := LocalGrid(small_app(), 2))
    assert (len(grid.sent), offsets(grid)) == (4, {})


def test_clients_without_dbe_stop_the_run_before_round_one():
    def mod(message, context, call_next):
        reply = call_next(message, context)
        del reply.content["dbe"]
        return reply

    with pytest.raises(UserError, match="no client answers with DBE"):
        run(DBE(FedAvg()), grid := LocalGrid(small_app([mod]), 2))
    assert len(grid.sent) == 1


@pytest.mark.parametrize(
    ("strategy", "settings", "message"),
    [
        (FedAvg, {}, "an instance"),
        (fixed(DBE(FedAvg())), {}, "already"),
        (fixed(FedAvg()), {"mean_regularization": True}, "without noise"),
        (FedAvg(), {"kapa": 1}, "Did you mean 'kappa'"),
        (FedAvg(), {"kappa": -1}, "'kappa'.*greater than or equal to 0"),
    ],
)
def test_misuse_is_named(strategy, settings, message):
    with pytest.raises(UserError, match=message):
        DBE(strategy, **settings)
