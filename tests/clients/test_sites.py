"""Real sites' data, state and absences, through the in-process grid."""

import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from flwr.app import Error, Message
from PIL import Image

from clients.node import reading
from fl_debias import Predictor, load_model
from fl_debias.base.errors import RunError, UserError
from fl_debias.commands import runs
from fl_debias.commands.partition import write_partition
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.folders.run import RunFolder
from strategies.federation import flower
from tests.fl_debias.data.test_own_data import ROLES, visits
from tests.support.grid import (
    Crash,
    SiteGrid,
    crash,
    kind_of,
    on_reply,
)
from tests.support.runs import QUICK, private_state, run, same, weights

SECURE = "privacy.secure=true"  # then a simulation hides its words as real sites do
TINY = "rounds=2", "bise.steps=2", "bise.finetune.steps=2", "bise.baselines=[]"
TABLE = "data.label=outcome", "data.bias=sex", "rounds=2", "bise.enabled=false"


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(flower, "START_UP_SECONDS", 5)
    monkeypatch.setattr(flower, "REJOIN_SECONDS", 0)
    monkeypatch.setattr(runs, "serving_coordinator", lambda config: None)


def rehearsal(*settings, preset="demo", changes=()):
    folders = write_partition(resolve(preset, read_overrides(settings)), Path("parts").resolve())
    grid = SiteGrid(folders, Path("state").resolve())
    return grid, grid.prepare(Path("run"), "parts/experiment.yaml", *changes)


def copy_at(grid, site, folder):
    return RunFolder(grid.state(site) / folder.identity())


def test_a_rehearsal_equals_its_simulation_and_no_site_needs_the_server_afterwards(finished):
    grid, folder = rehearsal(*QUICK)
    grid.finish(folder)
    assert folder.summary()["stages"] == finished.summary()["stages"]
    own, inputs = copy_at(grid, "1", folder), torch.randn(4, 3, 8, 8)
    shutil.rmtree(folder.path)
    assert same(private_state(own, "1"), private_state(finished, "1"))
    for client in (None, "1"):
        expected = load_model(finished.path, client=client)(inputs)
        assert torch.equal(load_model(own.path, client=client)(inputs), expected)
    assert [path.name for path in own.clients.iterdir() if path.is_dir()] == ["1"]


def a_table():
    table = visits().assign(dose=np.arange(400) % 30 / 8)
    table.loc[table.hospital == "NA", ["dose", "outcome"]] = np.nan, "=1+1"
    table.to_csv("visits.csv", index=False, sep=";", decimal=",")
    return "data.path=visits.csv", *ROLES


def texts():
    table = visits()
    table["text"] = [f"case {row} was seen in {ward} today" for row, ward in enumerate(table.ward)]
    table.to_csv("notes.csv", index=False)
    return "data.path=notes.csv", "data.text=text", "model.pretrained=false", SECURE, *ROLES


def arrays():
    rng = np.random.default_rng(0)
    np.savez(
        "a.npz", x=rng.normal(size=(200, 5)), y=np.arange(200) % 2, bias=np.arange(200) % 10 < 3
    )
    return "data.path=a.npz", "clients=2"


def image_list():
    table, rng = visits(90), np.random.default_rng(0)
    table["image"] = [f"{row}.png" for row in range(90)]
    for name in table.image:
        Image.fromarray(rng.integers(0, 255, (8, 8, 3), np.uint8)).save(name)
    table.to_csv("list.csv", index=False)
    return "data.path=list.csv", "model.width=0.1", *ROLES


@pytest.mark.parametrize("data", [a_table, texts, arrays, image_list])
def test_own_data_keeps_its_form_and_its_result(data):
    settings = (*data(), *TINY, "analysis=false")
    grid, folder = rehearsal(*settings, preset=None, changes={SECURE}.intersection(settings))
    grid.deploy()
    simulated = run(Path("simulated"), *settings, preset=None)
    assert same(weights(grid.finish(folder), "finetuned"), weights(simulated, "finetuned"))
    assert not list(Path("parts").rglob("pixels.npy"))


def hospitals(change=lambda table: table, *settings):
    """Three files, of which `change` alters the last."""
    table = visits(600).drop(columns="hospital")
    table["outcome"] = np.where(table.outcome == "=1+1", "Yes", "No")
    parts = {"north": table[:200], "east": table[200:400], "St Mary's": change(table[400:].copy())}
    for name, part in parts.items():
        part.to_csv(f"{name}.csv", index=False)
    grid = SiteGrid({name: f"{name}.csv" for name in parts}, Path("state").resolve())
    return grid, grid.prepare(Path("run"), None, *TABLE, *settings)


def test_a_site_may_lack_a_class_and_spell_the_other_its_own_way():
    grid, folder = hospitals(lambda t: t[t.outcome == "Yes"].assign(outcome="YES", sex="f"))
    grid.finish(folder)
    predictor = Predictor(copy_at(grid, "St Mary's", folder).path, client="St Mary's")
    predictions = predictor.predict("St Mary's.csv")
    assert [name.casefold() for name in predictions.classes] == ["no", "yes"]
    assert set(predictions.labels) == {predictions.classes[1]}
    assert np.shape(folder.result("global")["counts"]["test"]) == (2, 2, 2)


MISMATCHES = {
    "differs in its column 'weight': none to use": lambda t: t.drop(columns="weight"),
    "differs in its column 'visits': categories": lambda t: t.assign(visits="many"),
    "differs in its column 'outcome'": lambda t: t.assign(outcome=(t.outcome == "Yes").astype(int)),
    "has no column 'sex'": lambda t: t.rename(columns={"sex": "gender"}),
    "cannot be read": lambda t: t.assign(weight=["Mrs Smith", *t.weight[1:]]),
}


@pytest.mark.parametrize("cause", MISMATCHES)
def test_a_mismatch_names_the_site_and_the_field_and_quotes_no_cell(cause):
    grid, folder = hospitals(MISMATCHES[cause])
    with pytest.raises(UserError, match=f"St Mary's.*{cause}") as refusal:
        grid.finish(folder)
    assert "Smith" not in str(refusal.value)
    assert not folder.checkpoints.exists()


def test_a_label_outside_the_declared_classes_is_refused():
    typo = lambda t: t.assign(outcome=["Yse", *t.outcome[1:]])  # noqa: E731
    grid, folder = hospitals(typo, "data.classes=No,Yes")
    with pytest.raises(UserError, match=r"St Mary's.*outside data\.classes") as refusal:
        grid.finish(folder)
    assert "Yse" not in str(refusal.value)


MAPPING = """
[columns]
Geschlecht = "sex"
[codes.outcome]
1 = "No"
2 = "Yes"
[units]
weight = 0.001
"""


def test_a_site_maps_its_headers_codes_and_units_also_for_its_own_predictions():
    def own_ways(table):
        codes, grams = table.outcome.map({"No": 1, "Yes": 2}), (table.weight * 1000).round()
        return table.assign(outcome=codes, weight=grams).rename(columns={"sex": "Geschlecht"})

    grid, folder = hospitals()
    expected = Predictor(grid.finish(folder).path).predict("St Mary's.csv")
    shutil.rmtree(folder.path)
    grid, folder = hospitals(own_ways)
    with (grid.deploy().folders["St Mary's"].node_config).open("a") as file:
        file.write(MAPPING)
    grid.serve()
    found = Predictor(copy_at(grid, "St Mary's", grid.finish(folder)).path).predict("St Mary's.csv")
    np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-4)


def test_a_site_cannot_pass_for_another():
    grid, folder = hospitals()
    grid.configs[500]["name"] = "east"
    with pytest.raises(RunError, match="'north': its node config calls it 'east'"):
        grid.finish(folder)


def test_a_site_that_is_missing_at_the_start_is_named(monkeypatch):
    monkeypatch.setattr(flower, "START_UP_SECONDS", 0)
    grid, folder = hospitals()
    grid.away.add("east")
    with pytest.raises(RunError, match="these are not: east"):
        grid.finish(folder)


def test_the_server_cannot_choose_a_sites_paths(tmp_path):
    with pytest.raises(UserError, match="each site names its own data"):
        hospitals(lambda table: table, "data.path=north.csv")
    grid, folder = hospitals()
    (folder.path / "identity.json").write_text('{"format": 1, "identity": "../../outside"}')
    grid.finish(folder)
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"run", "state"}
    assert len(list(grid.root.glob("*/outside.*/models"))) == 3


def stopped(grid, folder):
    grid.intercept = on_reply("Train", 7, crash)
    with pytest.raises(Crash):
        grid.finish(folder)


def test_a_run_resumes_without_a_site_and_delivers_to_it_later():
    grid, folder = rehearsal(*QUICK)
    stopped(grid, folder)
    grid.away.add("2")
    grid.finish(folder)
    before, test_rows = weights(folder, "finetuned"), folder.result("global")["counts"]["floor"][1]
    assert "has not reached 2" in " ".join(folder.summary()["warnings"])

    grid.away.clear()
    assert runs.reopen_to_resume(folder, {})
    grid.finish(folder)
    assert same(weights(copy_at(grid, "2", folder), "finetuned"), before)
    assert test_rows < folder.result("global")["counts"]["floor"][1] == 4490
    assert not runs.reopen_to_resume(folder, {})


def test_a_site_whose_state_is_gone_is_reported_and_left_out():
    grid, folder = rehearsal(*QUICK)
    stopped(grid, folder)
    shutil.rmtree(grid.state("1"))
    assert "private state from round 2 is gone" in grid.finish(folder).summary()["warnings"][0]
    assert not list(grid.state("1").rglob("state-*"))


@pytest.mark.parametrize(
    "change",
    [lambda text: "".join(text.splitlines(True)[:-1]), lambda text: text.replace(",1,", ",2,", 1)],
    ids=["a row", "one value"],
)
def test_a_site_whose_data_changes_is_reported_and_left_out(change):
    grid, folder = hospitals(lambda table: table, "rounds=3")
    stopped(grid, folder)
    path, before = Path("east.csv"), os.stat("east.csv")
    path.write_text(change(path.read_text()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    Path("north.csv").write_bytes(Path("north.csv").read_bytes())
    absences = grid.finish(folder).absences()
    assert list(absences) == ["east"]
    assert "its data has changed" in absences["east"]["cause"]


def test_a_site_reads_its_data_once(monkeypatch):
    read_site = Mock(wraps=reading.read_site)
    monkeypatch.setattr(reading, "read_site", read_site)
    grid, folder = hospitals()
    grid.finish(folder)
    assert read_site.call_count == 3


def test_a_slow_site_is_not_waited_for_again_until_it_has_answered():
    grid, folder = rehearsal(*QUICK, changes=("rounds=5", "timeout=3", "bise.enabled=false"))
    held, asked = {}, []

    def intercept(message, reply):
        if kind_of(message) != "Train":
            return reply
        asked.append(grid.names[message.metadata.dst_node_id])
        if asked[-1] == "1" and asked.count("1") == 2:
            held[message.metadata.message_id] = reply
            return None
        if len(asked) == 8:
            grid.replies |= held
        return reply

    grid.intercept = intercept
    rounds = [row for row in grid.finish(folder).metrics() if row["phase"] == "train"]
    assert [row["clients"] for row in rounds] == [3, 2, 2, 3, 3]
    assert asked.count("1") == 4


def test_a_site_that_misses_the_frozen_model_gets_it_later():
    grid, folder = rehearsal(*QUICK)

    def lose(message, reply):
        next(grid.state(grid.names[message.metadata.dst_node_id]).rglob("frozen.*")).unlink()
        return Message(Error(0, "It restarted."), reply_to=message)

    grid.intercept = on_reply("MaskGradient", 2, lose)
    assert [absence["count"] for absence in grid.finish(folder).absences().values()] == [1]


def test_pruning_again_keeps_the_earlier_models_at_each_site():
    grid, folder = rehearsal(*QUICK)
    first = weights(folder, grid.finish(folder).summary()["chosen"])
    runs.reopen_to_prune(folder, {"bise.steps": 3, "bise.finetune.enabled": False})
    own = copy_at(grid, "0", grid.finish(folder))
    assert same(load_model(own.path, "pruned").state_dict(), weights(folder, "pruned"))
    assert same(load_model(own.path).state_dict(), weights(folder, folder.summary()["chosen"]))
    assert same(load_model(own.path / "earlier" / "1").state_dict(), first)
