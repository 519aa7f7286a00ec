"""Codes for missing, units and dates get their right values, or a question."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fl_debias.base.errors import UserError
from fl_debias.data.tables.dates import days
from fl_debias.data.tables.measures import agreed_readings
from fl_debias.data.tables.rules import SiteMapping, read_recode
from fl_debias.data.tables.table import TEXT, OpenQuestion
from tests.support.tables import AGES, ROWS, Read, frame

NAN = np.nan


def equal(found, expected):
    np.testing.assert_allclose(found[: len(expected)], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        (AGES, [-999, -9, -1, 99, 999, 9999.9, 888, ".a", "n/k", "Refused", "#NULL!"]),
        ([age - 45.5 for age in AGES], [-999, -99, 999]),
        (np.arange(-26, 62) / 10, [-9]),
        ([1, 2, 3, 4], [9, -9, -1, 99]),
        ([0, 1], [9, -9, 99]),
        (["yes", "no"], ["unknown", "don't know"]),
    ],
    ids=["ages", "signed", "small", "scale", "flag", "words"],
)
def test_a_code_for_missing_is_missing_in_training_and_for_one_new_row(values, codes):
    for code in codes:
        read = Read(
            frame(x=[code if n % 11 == 0 else values[n % len(values)] for n in range(ROWS)])
        )
        assert np.flatnonzero(np.isnan(read.numeric["x"])).tolist() == [*range(0, ROWS, 11)], code
        assert np.isnan(read.known({"age": [30], "x": [code]}).numeric["x"]).all(), code


def test_several_codes_a_zero_that_nobody_has_and_a_code_that_training_never_saw():
    read = Read(
        frame(x=[997, 998, 999, *AGES], chol=[0, *range(170, 200)], dose=[0, *range(70, 98)])
    )
    equal(read.numeric["x"], [NAN, NAN, NAN, 20])
    assert (np.isnan(read.numeric["chol"][0]), read.numeric["dose"][0]) == (True, 0)
    new = read.known({"age": [-999, 99], "x": [1, 1], "chol": [0, 1], "dose": [0, 0]})
    equal(new.numeric["age"], [NAN, 99])
    unmeasured = Read(frame(chol=[0], high_chol=[0]))
    equal([unmeasured.numeric["chol"][0], unmeasured.numeric["high_chol"][0]], [NAN, 0])
    assert Read(frame(x=[999, *AGES]), not_missing="x:999").numeric["x"][0] == 999


def test_ordinary_values_are_not_taken_for_codes():
    rng = np.random.default_rng(0)
    columns = {
        **{"a": range(100), "b": [-1, 1], "c": [-1, 0, 1], "d": range(-9, 10), "e": range(1, 10)},
        "oxygen": [*range(80, 100)],
        "fever": np.arange(960, 1000) / 10,
        "stay": [*rng.geometric(0.1, ROWS - 1), 98],
        "children": [*[0, 1, 2, 3] * 59, 0, 1, 2, 9],
        "share": ["1%", "2%", "99%"],
    }
    assert not np.isnan(list(Read(frame(**columns)).numeric.values())).any()


def test_row_by_row_no_value_decides_how_another_is_read():
    rules = {"parsing": {"row_by_row": True}}
    for others in (AGES, range(-20, 1200, 7)):
        equal(Read(frame(x=[-9, 999, 99, *others]), **rules).numeric["x"], [NAN, NAN, 99])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["70 kg", "80kg", "154 lbs", "3500 g"], [70, 80, 69.853, 3.5]),
        (["37 °C", "38,5 °C", "104 °F"], [37, 38.5, 40]),
        (["200 mg/dL", "180 mg/dl", "5 mmol/L", "2 g/L"], [200, 180, 193.325, 200]),
        (["25%", "3 %", "0.5"], [0.25, 0.03, 0.5]),
        (["25%", "3 %", "50"], [0.25, 0.03, 0.5]),
        (["70 kg", "80"], [70, 80]),
        (pd.to_timedelta([1, 2.5], "D"), [1, 2.5]),
        (["1 days 00:00:00", "2 days, 12:00:00"], [1, 2.5]),
    ],
)
def test_a_column_comes_in_one_unit(cells, values):
    equal(Read(frame(chol=cells)).numeric["chol"], values)


def test_a_column_of_units_and_a_new_row_in_another_unit():
    read = Read(frame(weight=[70, 80, 154], weight_unit=["kg", "kg", "lb"]))
    equal(read.numeric["weight"], [70, 80, 69.853])
    new = {"age": [30, 30], "weight": [154, 70], "weight_unit": ["lb", ""]}
    equal(read.known(new).numeric["weight"], [69.853, 70])


@pytest.mark.parametrize(
    ("cells", "cause", "setting"),
    [
        (["$5", "€6"], r"x mixes units, \$ and €", {"categorical": "x"}),
        (["5 mmol/L", "90 mg/dL"], "x mixes units", {"ignore": "x"}),
        (["70 kg", "150 lb", "90"], "data.units=x:kg", {"units": "x:kg"}),
        ([*range(150, 190), *np.arange(150, 190) / 100], "mix two units", {"numeric": "x"}),
        ([*np.arange(360, 400) / 10, *range(97, 104)], "mix two units", {"numeric": "x"}),
        (["01/02/2024", "03/04/2024"], "x:day-first", {"units": "x:day-first"}),
    ],
)
def test_what_is_open_is_asked_without_quoting_a_cell_in_public(cells, cause, setting):
    with pytest.raises(OpenQuestion, match=cause) as question:
        Read(frame(x=cells))
    assert str(cells[0]) not in question.value.public
    assert len(Read(frame(x=cells), **setting).dataset) == ROWS


def test_a_percentage_keeps_the_scale_that_training_had():
    new = {"age": [30], "x": ["25%"]}
    equal(Read(frame(x=range(10, 60))).known(new).numeric["x"], [25])
    equal(Read(frame(x=np.arange(10, 60) / 100)).known(new).numeric["x"], [0.25])
    with pytest.raises(UserError, match=r"Write 25% with its sign, or as 0\.25"):
        Read(frame(x=["10%", "40%"])).known(new | {"x": [25]})


def test_dates_in_their_spellings():
    noon = ["2024-01-31T13:00:00+01:00", "31/1/24 12:00 PM", "2024-01-31 12:00:00.000000Z"]
    spelled = ["31.01.2024", "Wed, 31 Jan 2024", "January 31st, 2024", "20240131", "2024年1月31日"]
    others = ["30/02/2024", "1.2.3", "10 12 14", "1-2", "", "nan"]
    found = days(pa.array([*noon, *spelled, "06:00", *others], TEXT), "day-first")
    np.testing.assert_equal(found, [*[45322.5] * 3, *[45322] * 5, 0.25, *[NAN] * 6])


def test_the_order_of_day_and_month_is_the_files_own_or_else_that_of_training():
    read = Read(frame(seen=["01/31/2024", "02/01/2024"]))
    equal(read.known({"age": [1], "seen": ["02/01/2024"]}).numeric["seen"] - 45322, [1])
    other = {"age": [1, 1], "seen": ["01/02/2024", "31/01/2024"]}
    equal(read.known(other).numeric["seen"] - 45322, [1, 0])
    with pytest.raises(UserError, match="has both '01/31/2024' and '31/01/2024'"):
        Read(frame(seen=["01/31/2024", "31/01/2024"]))


def test_clients_agree_on_codes_and_units():
    north, south = {"x": ["-9", "kg"]}, {"x": ["999"]}
    assert agreed_readings({"north": north, "south": south}) == {"x": ["-9", "999", "kg"]}
    with pytest.raises(UserError, match="'south' has x in lb, where 'north' has kg"):
        agreed_readings({"north": north, "south": {"x": ["lb"]}})


def test_a_site_maps_its_names_codes_and_units_and_no_coordinator_does():
    mapping = SiteMapping(
        columns={"Befund": "label", "Chol.": "chol"},
        codes={"label": {"1": 0, "2": 1}, "sex": {"m": "male", "W": "female", "X": ""}},
        units={"chol": 38.67, "heat": [1.8, 32]},
        features=["sex", "chol", "heat"],
    )
    own = frame(Befund=[1.0, 2.0], sex=["M", "w", "X"], heat=[40], **{"Chol.": ["5,5", "-9"]})
    own = own.drop(columns="label")
    site = Read(own, mapping=mapping, recode="sex:M=other")
    for read in (site, Read(own, recode=mapping.as_recode(), ignore="age")):
        assert read.dataset.labels.names == ["0", "1"]
        assert read.inputs.categorical["sex"].names == ["(missing)", "female", "male"]
        assert list(read.numeric) == ["heat", "chol"]
        equal(read.numeric["chol"], [212.685, NAN])
        equal(read.known(own[:1]).numeric["heat"], [104])
    with pytest.raises(UserError, match="no column 'chl'"):
        Read(frame(), mapping=SiteMapping(units={"chl": 2}))


def test_recode_rewrites_one_simulated_clients_rows():
    table = frame(site=["north", "south"], chol=[5, 200], label=[1, 1, 2, 0])
    recode = "north@chol*40,north@label:1=0,north@label:2=1"
    read = Read(table, client="site", recode=recode)
    assert (set(read.numeric["chol"]), *read.dataset.labels.codes[:4]) == ({200}, 0, 1, 1, 0)
    with pytest.raises(UserError, match=r"needs the column that data\.client names, site"):
        read.known(table.drop(columns="site"))
    with pytest.raises(UserError, match="no client is 'nord'"):
        Read(table, client="site", recode="nord@chol*40")
    assert read_recode(["y:<=50K=>=1"])[""].codes == {"y": {"<=50K": ">=1"}}
