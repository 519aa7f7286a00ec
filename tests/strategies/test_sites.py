import inspect

from flwr.supercore.inflatable.inflatable_utils import pull_objects

from fl_debias.config.resolve import resolve
from strategies.federation.flower import Sites


def test_flower_asks_again_soon_for_a_part_of_a_reply_that_is_not_there_yet(monkeypatch):
    monkeypatch.setitem(pull_objects.__kwdefaults__, "initial_backoff", 1)
    Sites(None, resolve("demo", {}))
    assert inspect.signature(pull_objects).parameters["initial_backoff"].default < 0.2
