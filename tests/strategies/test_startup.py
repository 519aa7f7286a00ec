"""Start-up: what may be named, what stops a run, and what the sums make of numbers."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from fl_debias.base import storage
from fl_debias.base.errors import UserError
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.data.inputs.tabular import coded_numbers
from fl_debias.preflight import survey
from fl_debias.startup import quantiles
from tests.support.grid import Crash, SiteGrid, crash, on_reply
from tests.support.private import TRAINING
from tests.support.runs import finish, prepare
from tests.support.secure import SECURE, Traffic

ROLES = "data.label=ill", "data.bias=sex"
SHORT = "rounds=1", "model.width=0.1", "bise.enabled=false"


def patients(seed, rows=150):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": rng.normal(45, 10, rows).round(),
            "chol": rng.normal(220, 45, rows).round(),
            "weight": rng.normal(76, 15, rows).round(1),
            "smokes": rng.integers(2, size=rows),
            "ward": rng.choice(["surgery", "geriatrics", "cardiology"], rows),
            "sex": rng.choice(["male", "female"], rows),
            "ill": rng.integers(2, size=rows),
        }
    )


def sites(change=lambda table, site: table, names="abcd"):
    tables = {site: change(patients(at), site) for at, site in enumerate(names)}
    for site, table in tables.items():
        table.to_csv(f"{site}.csv", index=False)
    pd.concat(t.assign(site=site) for site, t in tables.items()).to_csv("all.csv", index=False)
    return SiteGrid({site: f"{site}.csv" for site in names}, Path("state").resolve()).deploy()


def at_c(change):
    return lambda table, site: change(table) if site == "c" else table


def started(grid, *settings):
    """The roster of a run on real sites, which is ended as soon as it would train."""
    folder = grid.prepare(Path("run"), None, SECURE, *SHORT, *settings)
    stop = on_reply("WarmUp", 1, crash)
    grid.intercept = grid.traffic = Traffic(lambda seen, message, reply: stop(message, reply))
    with pytest.raises(Crash):
        grid.finish(folder)
    return storage.read_json(folder.roster_file)


def simulated(*settings):
    return survey(resolve(None, read_overrides(["data.path=all.csv", *settings]))).schema


def with_marks(table, site):
    """People with 3 visits, one with 25, and one who went to every site."""
    table = table.astype({"ill": object}).assign(
        remark=[f"zq{site}{row // 3}" for row in range(len(table))], town="Leeds"
    )
    table.loc[::2, "town"] = "York"
    table.loc[:24, ["ward", "sex", "town", "remark"]] = f"zq{site}often"
    table.loc[30:32, ["ward", "sex", "town", "ill"]] = "zqeverywhere"
    return table


@pytest.mark.parametrize(
    "settings",
    [
        (*ROLES, "data.audit=town,remark", "data.categorical=remark"),
        ("data.label=ill", "data.categorical=remark", "suspects=true"),
        (*ROLES, "data.name=text", "data.text=remark", "model.pretrained=false"),
        (*ROLES, "data.audit=town", "data.categorical=remark", *TRAINING),
    ],
)
def test_no_value_that_points_to_a_person_leaves(settings):
    grid = sites(with_marks, "abc")
    grid.intercept = traffic = Traffic()
    folder = grid.finish(grid.prepare(Path("run"), None, SECURE, *SHORT, *settings))
    said = repr([(seen.reply.answers, seen.order.fields, seen.order.briefing) for seen in traffic])
    assert "female" in said
    assert "zq" not in said
    files = [path for path in folder.path.rglob("*") if path.suffix in (".json", ".md", ".yaml")]
    assert not any("zq" in path.read_text() for path in files)
    assert storage.read_json(folder.roster_file)["schema"]["labels"] == ["0", "1"]
    own = (grid.state("a") / folder.identity() / "notes.json").read_text()
    assert "3 rows are left out" in own
    assert any("Site 'a' has" in note for note in folder.notes()) != (TRAINING[0] in settings)


def test_values_without_a_name_still_serve():
    schema = started(sites(with_marks), *ROLES, "data.categorical=remark")["schema"]
    assert set(schema["biases"]["sex"]) == {"female", "male", *(f"(only at {s})" for s in "abcd")}
    assert schema["encoding"]["hashed"]
    assert schema["encoding"]["categorical"] == {"remark": [], "town": [], "ward": []}


def test_visits_count_as_one_person_even_at_two_sites():
    def shared(table, site):
        table = table.assign(patient=[f"{site}{row}" for row in range(len(table))])
        table.loc[:5, ["patient", "sex"]] = "zqtwice"
        return table

    roster = started(sites(shared), *ROLES, "data.group=patient")
    assert roster["schema"]["biases"]["sex"] == ["female", "male", "(other)"]


def test_common_values_are_named_and_coded_as_in_a_simulation():
    roster = started(sites(), *ROLES)
    encoding = simulated(*ROLES, "data.client=site").encoding
    assert roster["schema"]["encoding"]["categorical"] == encoding["categorical"]
    assert encoding["categorical"] == {"ward": ["cardiology", "geriatrics", "surgery"]}


def test_a_class_that_one_site_alone_has_must_be_declared():
    def spelled(table, site):
        names = ["well", "ill", "dying" if site == "c" else "ill"]
        return table.assign(ill=[names[at] for at in [0, 1] * 70 + [2] * 10])

    grid = sites(spelled)
    with pytest.raises(UserError, match=r"'c' has a value of 'ill'.*data\.classes") as refusal:
        grid.finish(grid.prepare(Path("refused"), None, SECURE, *ROLES))
    assert "dying" not in str(refusal.value)
    assert sum(started(grid, *ROLES, "data.classes=well,ill,dying")["counts"][2]) > 0


def test_a_secure_simulation_keeps_the_classes_of_its_file():
    kinds = ["aa", "bb", "cc"] * 49 + ["zq"] * 3
    sites(lambda t, site: t.assign(ill=[f"{k}{site}" if k == "zq" else k for k in kinds]), "abc")
    table = pd.read_csv("all.csv")
    table.loc[:7, "ill"] = "dd"
    table.to_csv("all.csv", index=False)
    how = "data.path=all.csv", "data.client=site", *ROLES, *SHORT, SECURE
    with pytest.raises(Crash):
        finish(folder := prepare(Path("run"), *how, preset=None), on_reply("WarmUp", 1, crash))
    assert storage.read_json(folder.roster_file)["schema"]["labels"] == ["aa", "bb", "cc", "dd"]
    assert any("9 rows are left out" in note for note in folder.notes())


FAULTS = {
    "ill": lambda t: t.assign(ill=t.ill + 1),
    "sex": lambda t: t.assign(sex=t.sex.str[0].str.upper()),
    "ward": lambda t: t.assign(ward=t.ward.str[:4]),
    "smokes": lambda t: t.assign(smokes=t.smokes + 1),
    "chol": lambda t: t.assign(chol=(t.chol / 38.67).round(2)),
    "weight": lambda t: t.assign(weight=(t.weight * 2.2046).round()),
    "age": lambda t: t.assign(age=t.age * 12),
}


@pytest.mark.parametrize("column", FAULTS)
def test_other_codes_or_units_stop_a_run_by_site_and_column(column):
    grid, cause = sites(at_c(FAULTS[column])), f"'c' differs in its column '{column}'"
    with pytest.raises(UserError, match=cause):
        grid.finish(grid.prepare(Path("run"), None, SECURE, *ROLES))
    with pytest.raises(UserError, match=cause):
        simulated(*ROLES, "data.client=site")
    assert simulated(*ROLES, "data.client=site", f"data.may_differ={column}")


@pytest.mark.parametrize("column", ["ill", "sex", "chol"])
@pytest.mark.parametrize("odd", ["ab", "b"])
def test_two_camps_of_equal_size_are_noticed(column, odd):
    sites(lambda t, site: FAULTS[column](t) if site in odd else t, "abcd"[: 2 * len(odd)])
    with pytest.raises(UserError, match=f"differs in its column '{column}'"):
        simulated(*ROLES, "data.client=site")


@pytest.mark.parametrize("column", ["ill", "chol"])
def test_they_stop_a_private_run_before_it_trains(column):
    grid = sites(lambda table, site: at_c(FAULTS[column])(patients(ord(site), 900), site))
    grid.intercept = traffic = Traffic()
    with pytest.raises(UserError, match=f"'c' differs in its column '{column}'"):
        grid.finish(grid.prepare(Path("run"), None, SECURE, *ROLES, *TRAINING))
    assert not any(seen.order.kind == "NoisyGradient" for seen in traffic)


def test_a_mapping_mends_them():
    grid = sites(at_c(lambda table: FAULTS["sex"](FAULTS["chol"](table))))
    with open(grid.folders["c"].path / "node.toml", "a") as file:
        file.write('\n[codes.sex]\nM = "male"\nF = "female"\n[units]\nchol = 38.67\n')
    grid.serve()
    schema = started(grid, *ROLES)["schema"]
    assert schema["biases"] == {"sex": ["female", "male"]}
    assert schema["encoding"]["numeric"]["chol"]["mean"] == pytest.approx(220, abs=6)


def other_patients(table, site):
    rows = np.arange(len(table))
    table = table.assign(ill=rows % 3, room=[f"{site}-{row % 3}" for row in rows])
    return {
        "a": table[table.ill != 2],
        "b": table.assign(age=(table.age / 2 + 62).round(), chol=table.chol * 1.3),
        "c": table.assign(sex="female", ward="geriatrics", smokes=0),
        "d": table.assign(age=(table.age / 5).round(), weight=table.weight - 15),
    }[site]


def test_sites_with_other_patients_join():
    assert started(sites(other_patients), *ROLES)["schema"]["labels"] == ["0", "1", "2"]
    assert simulated(*ROLES, "data.client=site").labels == ["0", "1", "2"]


def test_rows_that_were_dealt_at_random_are_never_compared():
    table = patients(0, 400).assign(ill=np.arange(400) % 4)
    table.assign(chol=table.chol * 10.0**table.ill).to_csv("all.csv", index=False)
    for how in (
        ("partition.kind=dirichlet", "partition.alpha=0.1"),
        ("partition.kind=pathological",),
    ):
        assert len(simulated(*ROLES, "clients=3", *how).labels) == 4


def test_under_secure_sums_the_site_is_no_axis_of_a_table():
    grid = sites(lambda table, site: table.assign(place=f"St {site}", scanner=f"model {site}"))
    roster = started(grid, "data.label=ill", "data.bias=place,sex", "data.audit=scanner,ward")
    schema = roster["schema"]
    assert (schema["by_site"], [*schema["biases"]], [*schema["audits"]]) == (
        True,
        ["sex"],
        ["ward"],
    )
    assert np.shape(roster["counts"]) == (2, 2)
    assert [*simulated("data.label=ill", "data.bias=site", "data.client=site").biases] == ["site"]


def test_a_number_gets_its_scale_and_even_bands_from_sums():
    roster = started(sites(), "data.label=weight", "data.task=number")
    target, weights = roster["schema"]["target"], pd.read_csv("all.csv").weight
    assert (target["mean"], target["deviation"]) == pytest.approx((76, 15), abs=1.5)
    assert target["edges"] == pytest.approx(weights.quantile([1 / 3, 2 / 3]), abs=2)
    assert np.ptp(roster["counts"]) < 0.25 * np.mean(roster["counts"])


def test_pooled_scales_are_exact_beside_a_large_offset():
    table = patients(0).assign(weight=lambda t: -1e9 + t.weight)
    table.to_csv("all.csv", index=False)
    found = survey(resolve(None, read_overrides(["data.path=all.csv", *ROLES])))
    own = table.weight[np.concatenate([shard.train for shard in found.shards.values()])]
    scale = found.schema.encoding["numeric"]["weight"]
    assert scale["mean"] == pytest.approx(own.mean(), abs=1e-5)
    assert scale["deviation"] == pytest.approx(own.std(ddof=0), rel=1e-7)


def histogram(values):
    edges = quantiles.grid(values.mean(), values.std(), 1)
    return edges, np.bincount(np.searchsorted(edges, values, "right"), minlength=len(edges) + 1)


@pytest.mark.parametrize("outlier", [0, 1e9])
def test_pieces_can_express_a_bump_in_the_tail_of_a_column_that_is_mostly_zero(outlier):
    rng = np.random.default_rng(0)
    values = np.where(rng.random(20_000) < 0.9, 0, rng.integers(1, 100, 20_000) * 100.0)
    values[0] = outlier
    pieces = quantiles.pieces(*histogram(values), 1)
    scale = {"mean": values.mean(), "deviation": values.std(), "has_gaps": False, "pieces": pieces}
    coded = coded_numbers(torch.tensor(values), scale).numpy()
    assert abs(coded[:, 1:].mean(0)).max() < 0.05
    coded, bump = np.c_[coded, np.ones(len(coded))], (values > 4000) & (values < 6000)
    fitted = coded @ np.linalg.lstsq(coded, bump, rcond=None)[0]
    assert ((fitted > 0.5) != bump).sum() < 0.15 * bump.sum()
    assert not np.isin(pieces["edges"], values[values > 0]).any()
    assert quantiles.pieces(*histogram(values[:3000]), 1) is None


def test_no_band_is_empty():
    for values in np.r_[np.zeros(900), np.arange(100)], np.arange(1000) % 2.0, np.ones(9):
        cuts = quantiles.band_edges(*histogram(values), values.std() or 1, 3)
        assert np.bincount(np.digitize(values, cuts), minlength=len(cuts) + 1).all()
        assert bool(cuts) == bool(values.std())


@pytest.mark.parametrize(
    ("change", "what"),
    [
        (lambda t: t.assign(weight=t.weight + 1e-6), "column weight"),
        (lambda t: t.replace("surgery", "theatre"), "categories"),
        (lambda t: t[1:], "sizes"),
    ],
)
def test_a_simulation_resumes_only_on_the_same_data(change, what):
    patients(0).to_csv("all.csv", index=False)
    folder = prepare(Path("run"), "data.path=all.csv", *ROLES, *SHORT, "clients=2", preset=None)
    for _ in range(2):
        with pytest.raises(Crash):
            finish(folder, on_reply("WarmUp", 1, crash))
    change(patients(0)).to_csv("all.csv", index=False)
    with pytest.raises(UserError, match=f"has changed.*{what}"):
        finish(folder, on_reply("WarmUp", 1, crash))
